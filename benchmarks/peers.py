"""The CPU peers, each as a function from a float32 array to its LRN, with telemetry off."""

import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

# Strong enough that a wrong window fails the check.
ALPHA = 0.5

Layer = Callable[[Any], Any]


def _onnx_model(size: int, **attributes: float) -> bytes:
    from onnx import TensorProto, helper

    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, list("nchw")) for name in "xy")
    node = helper.make_node("LRN", ["x"], ["y"], size=size, **attributes)
    graph = helper.make_graph([node], "lrn", [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    return bytes(model.SerializeToString())


def onnx_runtime(size: int, threads: int = 1, **attributes: float) -> Layer:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(
        _onnx_model(size, **attributes), options, ["CPUExecutionProvider"]
    )
    return lambda array: session.run(None, {"x": array})[0]


def openvino(
    shape: tuple[int, ...], axes: list[int], size: int, alpha: float, beta: float, bias: float
) -> Layer:
    # Importing OpenVINO reports usage unless this package is missing.
    modules: dict[str, Any] = sys.modules
    modules["openvino_telemetry"] = None
    import openvino
    from openvino import opset13

    x = opset13.parameter(list(shape), openvino.Type.f32)
    model = openvino.Model([opset13.lrn(x, opset13.constant(axes), alpha, beta, bias, size)], [x])
    config = {
        "INFERENCE_NUM_THREADS": 1,
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_CPU_PINNING": False,
    }
    request = openvino.Core().compile_model(model, "CPU", config).create_infer_request()
    return lambda array: request.infer([array], share_inputs=True, share_outputs=True)[0]


def opencv(size: int, **attributes: float) -> Layer:
    import cv2

    cv2.setNumThreads(1)
    net = cv2.dnn.readNetFromONNX(np.frombuffer(_onnx_model(size, **attributes), np.uint8))

    def layer(array: Any) -> Any:
        net.setInput(array)
        return net.forward()

    return layer


def ncnn(size: int, alpha: float, beta: float) -> Layer:
    """ncnn has no batch axis, so this gives a list of images. Joining them would add a copy."""
    import ncnn

    net = ncnn.Net()
    net.opt.num_threads = 1
    net.opt.lightmode = False  # it crashes on an input whose memory ncnn does not own
    net.opt.use_fp16_storage = net.opt.use_bf16_storage = False
    # After the format's magic number come the counts of layers and tensors, and then the layers.
    lrn = f"LRN lrn 1 1 x y 0=0 1={size} 2={alpha:e} 3={beta:e} 4=1.0"
    net.load_param_mem(f"7767517\n2 2\nInput input 0 1 x\n{lrn}\n")
    net.load_model(ncnn.DataReaderFromEmpty())

    def one_image(image: Any) -> Any:
        with net.create_extractor() as extractor:
            extractor.input("x", ncnn.Mat(image))
            return np.asarray(extractor.extract("y")[1])

    return lambda array: [one_image(image) for image in array]


def pytorch(size: int, **arguments: float) -> Layer:
    import torch

    torch.set_num_threads(1)
    return lambda x: torch.nn.functional.local_response_norm(
        torch.from_numpy(x), size, **arguments
    ).numpy()
