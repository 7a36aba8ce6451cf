"""A program: the least that a FastAPI route can do, on the loopback port that it is given."""

import sys

import uvicorn
from fastapi import FastAPI
from fastapi.responses import JSONResponse

from benchmarks.processes import LOOPBACK

app = FastAPI()


@app.get("/")
async def answer() -> JSONResponse:
    return JSONResponse({"status": "ok"})


if __name__ == "__main__":
    port = int(sys.argv[1])
    uvicorn.run(
        app, host=LOOPBACK, port=port, access_log=False, proxy_headers=False, server_header=False
    )
