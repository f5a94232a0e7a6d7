"""Runs an ONNX model of one input and one output in another project's runtime.

Each run is a process of its own, because these libraries crash on models that they dislike, and
onnx2tf needs another environment. That process runs this file, in a folder that has model.onnx.
So the file imports nothing from the project.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np

MODEL = "model.onnx"


def run(runtime, model, x, python=sys.executable):
    """Return the model's output for x. `runtime` names one of the functions below."""
    environment = os.environ | {
        "ORT_DISABLE_TELEMETRY": "1",
        # onnx2tf looks for onnxsim on the PATH.
        "PATH": f"{Path(python).parent}{os.pathsep}{os.environ['PATH']}",
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copy(model, folder / MODEL)  # onnx2tf overwrites the file that it is given
        np.save(folder / "x.npy", x)
        command = [python, __file__, runtime]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return np.load(folder / "y.npy")


def onnxruntime(x):
    from onnxruntime import InferenceSession

    session = InferenceSession(MODEL)
    return session.run(None, {session.get_inputs()[0].name: x})[0]


def openvino_core():
    sys.modules["openvino_telemetry"] = None  # OpenVINO then uses a stub, which sends nothing
    from openvino import Core

    return Core()


def compiled_by_openvino(model, precision):
    return openvino_core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": precision})


def openvino(x):
    return compiled_by_openvino(MODEL, "f32")(x)[0]


def openvino_f16(x):
    return compiled_by_openvino(MODEL, "f16")(x)[0]


def opencv(x):
    import cv2

    network = cv2.dnn.readNetFromONNX(MODEL)
    network.setInput(x)
    return network.forward()


def ncnn(x):
    from ncnn import Mat, Net

    # The package pnnx imports PyTorch, which the program inside it does not need.
    pnnx = shutil.which("pnnx", path=Path(find_spec("pnnx").origin).parent)
    shape = ",".join(map(str, x.shape))
    subprocess.run([pnnx, MODEL, f"inputshape=[{shape}]", "fp16=0"], check=True)
    network = Net()
    network.opt.use_fp16_storage = network.opt.use_fp16_packed = False
    network.opt.use_fp16_arithmetic = network.opt.use_bf16_storage = False
    if network.load_param("model.ncnn.param") or network.load_model("model.ncnn.bin"):
        sys.exit("ncnn cannot load the model")

    def infer(sample):
        extractor = network.create_extractor()
        extractor.input("in0", Mat(sample).clone())
        status, output = extractor.extract("out0")
        if status:
            sys.exit("ncnn cannot run the model")
        return np.array(output)

    return np.stack([infer(sample) for sample in x])  # ncnn has no batch axis


def tract(x):
    from tract import onnx

    return onnx().load(MODEL).into_model().into_runnable().run([x])[0].to_numpy()


def tract_f16(x):
    """tract converts the model itself, as its users do for a phone."""
    from tract import DatumType, FloatPrecision, onnx

    model = onnx().load(MODEL).into_model()
    model.transform(FloatPrecision(DatumType.F32, DatumType.F16))
    return model.into_runnable().run([x.astype(np.float16)])[0].to_numpy()


def mnn(x):
    # Never use the command mnnconvert or the module MNN.tools.mnnconvert. They install a package
    # and report to an outside server. _tools is the converter that they wrap.
    import _tools
    from MNN import expr, nn

    _tools.mnnconvert(["", "-f", "ONNX", "--modelFile", MODEL, "--MNNModel", "model.mnn"])
    network = nn.load_module_from_file("model.mnn", [], [])
    output = network.forward(expr.const(x.astype(np.float32), list(x.shape), expr.NCHW))
    return np.array(expr.convert(output, expr.NCHW).read())


def tflite(x):
    from ai_edge_litert.interpreter import Interpreter
    from onnx2tf import onnx2tf

    # It would download photographs, on which it compares its layers with ONNX Runtime's.
    samples = np.random.default_rng(0).random((20, 128, 128, 3), np.float32)
    onnx2tf.download_test_image_data = lambda: samples
    onnx2tf.convert(MODEL, output_folder_path="converted")
    interpreter = Interpreter("converted/model_float32.tflite")
    (source,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
    x = np.moveaxis(x, 1, -1)  # the converted model has its channels last
    interpreter.resize_tensor_input(source["index"], x.shape)
    interpreter.allocate_tensors()
    interpreter.set_tensor(source["index"], x)
    interpreter.invoke()
    return np.moveaxis(interpreter.get_tensor(result["index"]), -1, 1)


if __name__ == "__main__":
    np.save("y.npy", globals()[sys.argv[1]](np.load("x.npy")))
