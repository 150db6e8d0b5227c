"""The command, with something going wrong in one worker at one step."""

import ctypes
import itertools
import os
import signal
import time

import torch

from fusedrnn.cli.command import main
from fusedrnn.trainer.loop import Trainer


def main_with_fault(arguments, fault, rank, step):
    """For a child process. `fault` is a signal's name, "sleep", "hold_gil", "nan_loss" or "explode"."""
    run = Trainer.run

    def faulty_run(trainer, *run_arguments):
        loss = trainer.recipe.loss

        def faulty_loss(model, batch):
            now = trainer.workers.rank == rank and trainer.progress.step + 1 == step
            if now and fault.startswith("SIG"):
                os.kill(os.getpid(), signal.Signals[fault])
            elif now and fault == "sleep":
                time.sleep(1000)
            elif now and fault == "hold_gil":
                ctypes.PyDLL(None).sleep(1000)
            elif now and fault == "explode":
                trainer.recipe.model.decoder.bias.data.normal_(std=1000)
            result = loss(model, batch)
            if now and fault == "nan_loss":
                return result._replace(objective=result.objective + torch.nan)
            return result

        trainer.recipe.loss = faulty_loss
        return run(trainer, *run_arguments)

    Trainer.run = faulty_run
    return main(arguments)


def main_killed_in_a_save(arguments, save):
    replace, calls = os.replace, itertools.count(1)

    def tear_and_die(partial, path):
        if next(calls) == save:
            os.truncate(partial, os.path.getsize(partial) // 2)
            os.kill(os.getpid(), signal.SIGKILL)
        replace(partial, path)

    os.replace = tear_and_die
    return main(arguments)
