"""One step of gradient descent. The inputs are the rate, the step's number, and then a list of each
kind of tensor: the weights, their gradients, and what the method remembers of them."""

from ..value import Call, Value
from .table import rule

DOMAIN = "ai.onnx.preview.training"


def _step(call: Call, x: Value, gradient: Value, *memory: Value) -> list[Value]:
    rate, number = call[0].cast(x.dtype), call[1].cast(x.dtype)
    gradient += x * call.get("norm_coefficient", 0.0)
    alpha, beta, epsilon = call.get("alpha", 0.9), call.get("beta", 0.999), call.get("epsilon", 1e-6)
    if call.op == "Momentum":
        speed = memory[0] * alpha + gradient * (number > 0).where(x.like(beta), 1)
        return [x - rate * (gradient + speed * alpha if call.get("mode") == "nesterov" else speed), speed]
    if call.op == "Adagrad":
        squares = memory[0] + gradient * gradient
        rate /= number * call.get("decay_factor", 0.0) + 1
        return [x - rate * gradient / (squares.op("Sqrt") + epsilon), squares]
    speed, squares = (
        memory[0] * alpha + gradient * (1 - alpha),
        memory[1] * beta + gradient * gradient * (1 - beta),
    )
    unbiased = rate * (1 - x.like(beta).op("Pow", number)).op("Sqrt") / (1 - x.like(alpha).op("Pow", number))
    moved = x - (number > 0).where(unbiased, rate) * speed / (squares.op("Sqrt") + epsilon)
    return [moved * (1 - call.get("norm_coefficient_post", 0.0)), speed, squares]


@rule(f"{DOMAIN}.Adagrad", f"{DOMAIN}.Adam", f"{DOMAIN}.Momentum")
def optimiser(call: Call) -> list[Value]:
    tensors = call.inputs[2:]
    count = len(tensors) // (4 if call.op == "Adam" else 3)
    steps = [_step(call, *tensors[index::count]) for index in range(count)]
    return [result for results in zip(*steps, strict=True) for result in results]
