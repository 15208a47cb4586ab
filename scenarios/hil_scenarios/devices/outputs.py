"""The kinds of output, which send the target's position to other programs during a run."""

import logging
import time
from typing import Literal, Self

from pydantic import Field, model_validator

from hil_controllers.beam_hold import BeamHoldReason
from hil_controllers.estimation.interface import Estimate
from hil_controllers.prediction.interface import Predictor
from hil_drivers.core.clock import ms_to_ns
from hil_drivers.core.options import NoOptions, make_key_error
from hil_drivers.devices.openigtlink.connections import DEFAULT_PORT, IgtlSender, TcpAddress
from hil_drivers.devices.openigtlink.messages import encode_string, encode_translation
from hil_scenarios.devices.connector import DeviceConnector

TARGET_DEVICE_NAME, BEAM_DEVICE_NAME = "HilTarget", "HilBeam"
SEND_BUFFER_BYTES = 4096  # small, so that a slow reader does not receive old positions


class PositionOutput:
    """No output is sent."""

    Options: type = NoOptions

    def __init__(
        self, options: NoOptions, connector: DeviceConnector, predictor: Predictor
    ) -> None:
        pass

    def observe_estimate(self, estimate: Estimate) -> None:
        """Store `estimate`, the newest valid one."""

    def publish_state(self, now_ns: int, hold_reason: BeamHoldReason) -> None:
        """Send the target's position at `now_ns`, and the `hold_reason` of the latest command."""


class IgtlOutput(PositionOutput):
    """The target's position, and whether the beam is permitted, over OpenIGTLink."""

    REAL = True

    class Options(TcpAddress):
        port: int = Field(
            DEFAULT_PORT + 1,
            ge=0,
            le=65_535,
            description=TcpAddress.model_fields["port"].description,
        )
        position: Literal["forecast", "estimate"] = Field(
            "forecast", description="Send the predictor's forecast, or the newest valid estimate."
        )
        horizon_ms: float = Field(
            0, ge=0, le=5000, description="The forecast's horizon, from the time of sending."
        )

        @model_validator(mode="after")
        def _refuse_unused_horizon(self) -> Self:
            if self.horizon_ms and self.position == "estimate":
                raise make_key_error("horizon_ms", "has no effect on an estimate; omit it")
            return self

    def __init__(self, options: Options, connector: DeviceConnector, predictor: Predictor) -> None:
        self._options, self._clock, self._predictor = options, connector.clock, predictor
        self._sender = IgtlSender(options, backlog=1, buffer_bytes=SEND_BUFFER_BYTES)
        connector.callback(self._sender.close)
        logging.getLogger("hil").warning("Sending positions, %s", self._sender.endpoint.description)

    def observe_estimate(self, estimate: Estimate) -> None:
        self._estimate = estimate

    def publish_state(self, now_ns: int, hold_reason: BeamHoldReason) -> None:
        if not self._sender.has_reader:
            return
        epoch_ns = time.time_ns() - self._clock.read_run_ns()
        # Any other reason may mask an invalid position.
        is_valid = hold_reason in (BeamHoldReason.NONE, BeamHoldReason.GATED)
        position = self._encode_position(now_ns, epoch_ns) if is_valid else b""
        state = hold_reason.name.lower() if hold_reason else "permitted"
        self._sender.send_message(
            position + encode_string(BEAM_DEVICE_NAME, epoch_ns + now_ns, state)
        )

    def _encode_position(self, now_ns: int, epoch_ns: int) -> bytes:
        """The message's timestamp is the time for which the position holds."""
        time_ns, position_mm = self._estimate.acquired_ns, self._estimate.position_mm
        if self._options.position == "forecast":
            time_ns = now_ns + ms_to_ns(self._options.horizon_ms)
            position_mm = self._predictor.at(time_ns).position_mm
        return encode_translation(TARGET_DEVICE_NAME, epoch_ns + time_ns, position_mm)
