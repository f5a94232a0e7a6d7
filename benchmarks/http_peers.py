"""The servers that the HTTP benchmark compares with. Each listens on loopback, at LRN_PORT."""

import json
import os
import sys
import sysconfig
from typing import Any

import numpy as np

from benchmarks import peers

HOST = "127.0.0.1"


async def raw_echo(scope: Any, receive: Any, send: Any) -> None:
    pieces, more = [], True
    while more:
        message = await receive()
        pieces.append(message.get("body", b""))
        more = message.get("more_body", False)
    headers = [(b"content-length", b"%d" % sum(map(len, pieces)))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": b"".join(pieces)})


def fastapi_app(compute: bool) -> Any:
    from fastapi import FastAPI, Request, Response

    app = FastAPI()
    layer = peers.onnx_runtime(5, threads=0, alpha=peers.ALPHA) if compute else None

    @app.post("/lrn")
    async def operate(request: Request) -> Response:
        body = await request.body()
        if layer:
            sizes = json.loads(request.headers["LRN-Descriptor"])["InputTensor"]["Sizes"]
            body = layer(np.frombuffer(body, np.float32).reshape(sizes)).tobytes()
        return Response(body, media_type="application/octet-stream")

    return app


def serve_triton(port: int) -> None:
    from pytriton.decorators import sample
    from pytriton.model_config import ModelConfig, Tensor
    from pytriton.triton import Triton, TritonConfig

    layer = peers.onnx_runtime(5, threads=0, alpha=peers.ALPHA)
    # Triton's own process must find this environment's Python and its library.
    os.environ["PATH"] = f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}"
    os.environ["LD_LIBRARY_PATH"] = sysconfig.get_config_var("LIBDIR")
    # By default it would also open gRPC and metrics ports, on every interface.
    config = TritonConfig(http_address=HOST, http_port=port, allow_grpc=False, allow_metrics=False)
    with Triton(config=config) as triton:
        inputs, outputs = (
            [Tensor(name=name, dtype=np.float32, shape=(-1,) * 4)] for name in ("input", "output")
        )
        infer = sample(lambda **tensors: {"output": layer(tensors["input"])})
        triton.bind("lrn", infer, inputs, outputs, config=ModelConfig(batching=False))
        triton.serve()


def main(name: str, port: int) -> None:
    if name == "triton":
        serve_triton(port)
        return
    import uvicorn

    app = raw_echo if name == "raw" else fastapi_app(compute=name == "onnxruntime")
    quiet: dict[str, Any] = {"access_log": False, "proxy_headers": False, "server_header": False}
    uvicorn.run(app, host=HOST, port=port, lifespan="off", **quiet)


if __name__ == "__main__":
    main(sys.argv[1], int(os.environ["LRN_PORT"]))
