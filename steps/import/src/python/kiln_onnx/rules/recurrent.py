"""RNN, GRU and LSTM, unrolled over their fixed number of steps."""

from typing import Any

from ..value import Call, Refused, Value
from .table import rule

DEFAULT_ACTIVATIONS = {
    "RNN": ["Tanh"],
    "GRU": ["Sigmoid", "Tanh"],
    "LSTM": ["Sigmoid", "Tanh", "Tanh"],
}

PARAMETERS: dict[str, dict[str, float | None]] = {
    "Affine": {"alpha": None, "beta": None},
    "Elu": {"alpha": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "LeakyRelu": {"alpha": 0.01},
    "ScaledTanh": {"alpha": None, "beta": None},
    "ThresholdedRelu": {"alpha": 1.0},
    **{name: {} for name in ("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")},
}
"""What each activation takes from `activation_alpha` and `activation_beta`, with its defaults."""


def _activations(call: Call) -> list[tuple[str, dict[str, Any]]]:
    """The written activations. Only those that have a parameter use up a value of its list."""
    lists = {key: iter(call.get(f"activation_{key}", [])) for key in ("alpha", "beta")}
    names, found = {name.lower(): name for name in PARAMETERS}, []
    for written in map(bytes.decode, call.get("activations", [])):
        if written.lower() not in names:
            raise Refused(f"its activation {written} is not one of ONNX's")
        name = names[written.lower()]
        given = {key: next(lists[key], default) for key, default in PARAMETERS[name].items()}
        if None in given.values():
            raise Refused(f"its activation {name} needs a value in activation_alpha and in activation_beta")
        found.append((name, given))
    return found


@rule(*DEFAULT_ACTIVATIONS)
def recurrent(call: Call) -> list[Value]:
    graph, direction = call.graph, call.get("direction", "forward")
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    runs = [_Direction(call, index).run(back) for index, back in enumerate(backwards)]
    outputs, *states = (graph.concat(parts, -3) for parts in zip(*runs, strict=True))
    if call.get("layout"):
        return [outputs.transpose([2, 0, 1, 3]), *(state.transpose([1, 0, 2]) for state in states)]
    return [outputs, *states]


class _Direction:
    def __init__(self, call: Call, index: int) -> None:
        self.call, self.index, self.width = call, index, call[2].dim(2)
        defaults = DEFAULT_ACTIVATIONS[call.op]
        self.activations = _activations(call)[index * len(defaults) :][: len(defaults)]
        self.activations = self.activations or [(name, {}) for name in defaults]
        self.recurrence = call[2].take(index).transpose([1, 0])
        bias = call.optional(3) or call.graph.full([2, 2 * call[2].dim(1)], 0, call[0].dtype)
        self.input_bias, self.state_bias = (bias.take(index).reshape([2, -1]).take(i) for i in (0, 1))

    def run(self, backwards: bool) -> list[Value]:
        """Every step's output as [steps, 1, batch, width], then each state as [1, batch, width]."""
        call, lengths = self.call, self.call.optional(4)
        x = call[0].transpose([1, 0, 2]) if call.get("layout") else call[0]
        inputs = x @ call[1].take(self.index).transpose([1, 0]) + self.input_bias
        steps, dims = range(x.dim(0)), [x.dim(1), self.width]
        states, outputs = [], {}
        for initial in map(call.optional, (5, 6) if call.op == "LSTM" else (5,)):
            zeros = call.graph.full(dims, 0, x.dtype)
            states.append(initial.take(self.index, call.get("layout", 0)) if initial else zeros)
        for step in reversed(steps) if backwards else steps:
            new = self.step(inputs.take(step), *states)
            outputs[step] = new[0]
            if lengths is not None:
                live = lengths.reshape([-1, 1]) > step
                outputs[step] = live.where(new[0], 0)
                new = [live.where(now, old) for now, old in zip(new, states, strict=True)]
            states = new
        whole = call.graph.concat([outputs[step].reshape([1, 1, *dims]) for step in steps], 0)
        return [whole, *(state.reshape([1, *dims]) for state in states)]

    def gate(self, gates: Value, number: int) -> Value:
        return gates.slice(-1, number * self.width, (number + 1) * self.width)

    def activate(self, number: int, x: Value) -> Value:
        limit = self.call.get("clip")
        x = x.clip(-limit, limit) if limit and number < 2 else x
        name, given = self.activations[number]
        if name == "Affine":
            return x * given["alpha"] + given["beta"]
        if name == "ScaledTanh":
            return (x * given["beta"]).op("Tanh") * given["alpha"]
        return x.op(name, **given)

    def step(self, x: Value, hidden: Value, cell: Value | None = None) -> list[Value]:
        from_state = hidden @ self.recurrence + self.state_bias
        gates = x + from_state
        if cell is not None:
            return self.lstm_step(gates, cell)
        if self.call.op == "RNN":
            return [self.activate(0, gates)]
        update, reset = (self.activate(0, self.gate(gates, number)) for number in (0, 1))
        if self.call.get("linear_before_reset"):
            recalled = reset * self.gate(from_state, 2)
        else:
            recalled = (reset * hidden) @ self.gate(self.recurrence, 2) + self.gate(self.state_bias, 2)
        return [(1 - update) * self.activate(1, self.gate(x, 2) + recalled) + update * hidden]

    def lstm_step(self, gates: Value, cell: Value) -> list[Value]:
        peepholes = self.call.optional(7)

        def opened(number: int, cell: Value) -> Value:
            gate = self.gate(gates, number)
            if peepholes is not None:
                gate += self.gate(peepholes.take(self.index), number) * cell
            return self.activate(0, gate)

        admit = opened(0, cell)
        keep = 1 - admit if self.call.get("input_forget") else opened(2, cell)
        cell = keep * cell + admit * self.activate(1, self.gate(gates, 3))
        return [opened(1, cell) * self.activate(2, cell), cell]
