"""Turns a graph into a forward and a backward loop, and the products that run before and after them.

Lengths, resets, truncation and the clip become element-wise work here, so no back end has code for them.
`forward` and `backward` each run a few passes, which have a file each:

    before     takes the products of the inputs out of the loop
    saving     chooses what forward keeps for backward
    unreached  leaves out what the loss does not reach
    loops      orders the rows that a step writes into stages
    strips     finds the axes along which a loop falls into independent parts

Beside those of the graph, the loops' buffers have these roles:

    carry      a state, or its gradient, on its way from step to step
    before     the result of a product of an input, for all steps
    output     an output
    saved      what backward needs of forward
    kept       a state at the start of each stretch, where backward replays forward
    replay     such a state, on its way through the replay
    gradient   what the work after the backward loop needs of it
    tally      for a clipper, how many steps of each row it has clipped and zeroed
"""
