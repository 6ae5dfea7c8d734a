"""Runs the application on uvicorn."""

import socket

import uvicorn

from ledom.errors import DeviceError
from ledom.serve.app import create_app
from ledom.serve.listener import get_base_url
from ledom.serve.served_model import ServedModel
from ledom.utils.logging import log

SHUTDOWN_TIMEOUT_SECONDS = 10
_KEEP_ALIVE_SECONDS = 75  # longer than clients keep an idle connection, so that none reuses one as it closes


class ModelServer(uvicorn.Server):
    """Serves `model` until a signal arrives or `should_exit` is set."""

    def __init__(self, model: ServedModel, api_key: str, max_sequences: int) -> None:
        config = uvicorn.Config(
            create_app(model, api_key, max_sequences),
            lifespan="off",
            ws="none",
            log_level="warning",
            access_log=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
        )
        super().__init__(config)
        self.model = model

    def serve_until_stopped(self, listener: socket.socket) -> None:
        """Answer requests on `listener`, then close the model. Raises `DeviceError` if the model thread died."""
        self.model.thread.start()
        try:
            log.info(f"Serving {self.model.name} ({self.model.lm.direction}) at {get_base_url(listener)}")
            self.run([listener])
            if not self.model.thread.is_alive():
                raise DeviceError("the server stopped, because the engine could not recover from the error above")
        finally:
            self.model.close()

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or not self.model.thread.is_alive()
