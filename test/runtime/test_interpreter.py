import numpy as np

from praxis_ros.bundle.manifest import Call
from praxis_ros.runtime.interpreter import Interpreter


class ReusingRunner:
    """Like the CUDA runner, each program writes every result into the same memory."""

    def __init__(self):
        self.memory, self.copies = {"add": np.zeros(1), "double": np.zeros(1)}, 0

    def call(self, program, inputs):
        self.memory[program][:] = sum(inputs) if program == "add" else 2 * inputs[0]
        return [self.memory[program]]

    def keep(self, result):
        self.copies += 1
        return result.copy()

    upload = download = staticmethod(np.asarray)


def interpreter_of(runner, *calls):
    schedule = [Call(program=name, inputs=inputs, outputs=(out,)) for out, name, inputs in calls]
    return Interpreter(runner, {"main": schedule}, {"one": np.ones(1)})


def test_a_result_survives_the_next_call_of_its_program():
    interpreter = interpreter_of(
        ReusingRunner(),
        ("two", "double", ("one",)),
        ("four", "double", ("two",)),
        ("six", "add", ("two", "four")),
    )
    interpreter.run("main")
    assert [interpreter.download(name).item() for name in ("two", "four", "six")] == [2, 4, 6]


def test_results_that_are_only_replaced_are_never_copied():
    runner = ReusingRunner()
    interpreter = interpreter_of(runner, ("x", "double", ("x",)), ("y", "add", ("x", "one")))
    interpreter.upload("x", np.ones(1))
    for _ in range(3):
        interpreter.run("main")
    assert (interpreter.download("y").item(), runner.copies) == (9, 0)


def test_forks_share_weights_and_no_result():
    first = interpreter_of(ReusingRunner(), ("x", "add", ("x", "one")))
    forks = [first, first.fork(), first.fork()]
    for number, fork in enumerate(forks):
        fork.upload("x", np.full(1, 100.0 * number))
    for number in (0, 1, 1, 2, 0, 1):
        forks[number].run("main")
    assert [fork.download("x").item() for fork in forks] == [2, 103, 201]
