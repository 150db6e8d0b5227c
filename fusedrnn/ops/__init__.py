"""The `autograd.Function`s, their argument checks and the choice of back end."""
