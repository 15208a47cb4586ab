"""Every built-in kind of component, by scenario section. A new kind takes one line here."""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, StringConstraints

from hil_controllers.hifu.power import PowerOptions
from hil_drivers.core.options import Options
from hil_scenarios.config.registry import ComponentRegistry

if TYPE_CHECKING:
    from hil_controllers.estimation.interface import Estimator
    from hil_controllers.prediction.interface import Predictor
    from hil_controllers.thermometry.readings import Thermometer


class StageOptions(Options):
    """The keys that every motion stage has."""

    directions: (
        Annotated[str, StringConstraints(to_upper=True, pattern="^[LRAPSIlrapsi]{1,3}$")] | None
    ) = Field(
        None,
        description="The patient direction of each axis, as one letter of L, R, A, P, S, I. By "
        "default S, PS or LPS.",
    )


def _qualify_classes(module: str, **classes: str) -> dict[str, str]:
    """Return "`module`:Class" by kind. An underscore in a keyword is a hyphen in the kind."""
    return {kind.replace("_", "-"): f"{module}:{name}" for kind, name in classes.items()}


MODALITIES: dict[str, str] = {
    "hifu": "hil_scenarios.modalities.hifu:HifuModality",
    "mlc": "hil_scenarios.modalities.mlc:MlcModality",
}
BREATHING = ComponentRegistry[Any](
    _qualify_classes(
        "hil_simulators.patient.breathing",
        irregular="IrregularBreathing",
        sinusoid="Sinusoid",
        sine_and_steps="SineAndSteps",
        trace="TraceBreathing",
    )
)
EVENTS = ComponentRegistry[Any](
    _qualify_classes(
        "hil_simulators.patient.motion",
        cough="Cough",
        breath_hold="BreathHold",
        drift="Drift",
        bulk_shift="BulkShift",
        pattern_change="PatternChange",
    ),
    requires_kind=True,
)
SCANNERS = ComponentRegistry[Any](
    {
        "epi": "hil_scenarios.sources.phantom:PhantomSource",
        "bssfp": "hil_scenarios.sources.phantom:BssfpPhantomSource",
        "recorded": "hil_scenarios.sources.recording:RecordedSource",
        "igtl": "hil_scenarios.sources.external:LiveSource",
    },
    plugin_methods=["iter_acquisitions", "read_frame"],
)
PLUGIN_SOURCE = "hil_scenarios.sources.external:PluginSource"  # wraps a plug-in's scanner driver
OUTPUTS = ComponentRegistry[Any](
    _qualify_classes("hil_scenarios.devices.outputs", none="PositionOutput", igtl="IgtlOutput")
)
IMAGE_ESTIMATORS: ComponentRegistry[Estimator] = ComponentRegistry(
    {
        "direct-pca": "hil_controllers.estimation.direct_pca:DirectPcaEstimator",
        **_qualify_classes(
            "hil_controllers.estimation.paper_methods",
            direct_pca_paper="PaperDirectPcaEstimator",
            pca_minimisation="PcaMinimisationEstimator",
            horn_schunck="HornSchunckEstimator",
        ),
        "manifold": "hil_controllers.manifold.estimator:ManifoldEstimator",
        "manifold-paper": "hil_controllers.manifold.paper_methods:PaperManifoldEstimator",
    },
    plugin_methods=["learn", "update"],
)
ESTIMATORS = replace(
    IMAGE_ESTIMATORS,
    classes=IMAGE_ESTIMATORS.classes
    | {"truth": "hil_scenarios.sources.truth_components:TruthEstimator"},
)
REAL_PREDICTORS: ComponentRegistry[Predictor] = ComponentRegistry(
    {
        "adaptive": "hil_controllers.prediction.adaptive:AdaptivePredictor",
        "hold": "hil_controllers.prediction.path_predictors:ZeroOrderHoldPredictor",
        "linear": "hil_controllers.prediction.path_predictors:LinearPredictor",
        "ar": "hil_controllers.prediction.linear_models:AutoregressivePredictor",
        "kalman": "hil_controllers.prediction.linear_models:KalmanPredictor",
        "manifold": "hil_controllers.manifold.predictor:ManifoldPredictor",
        "manifold-paper": "hil_controllers.manifold.paper_methods:PaperManifoldPredictor",
    },
    plugin_methods=["observe", "at"],
)
PREDICTORS = replace(
    REAL_PREDICTORS,
    classes=REAL_PREDICTORS.classes
    | {"truth": "hil_scenarios.sources.truth_components:TruthPredictor"},
)
SERVOS = ComponentRegistry[Any](
    _qualify_classes(
        "hil_controllers.hifu.servos",
        none="PassThroughServo",
        feed_forward="FeedForwardServo",
        pi="PiServo",
        smith="SmithPredictorServo",
    )
    | {"mpc": "hil_controllers.hifu.predictive_servo:ModelPredictiveServo"},
    plugin_methods=["step"],
)
CONTROLLERS = ComponentRegistry[Any](
    _qualify_classes(
        "hil_controllers.aiming",
        track="TrackingController",
        gate="GatingController",
        static="StaticController",
        track_gate="TrackingGatingController",
    ),
    plugin_methods=["plan", "step"],
)
DEVICES = ComponentRegistry[Any](
    _qualify_classes(
        "hil_scenarios.devices.therapy",
        mock_hifu="MockHifuFactory",
        mock_mlc="MockMlcFactory",
        serial_hifu="SerialHifuFactory",
        serial_mlc="SerialMlcFactory",
    ),
    plugin_methods=["acts_at", "send", "poll"],
)
STAGES = ComponentRegistry[Any](
    {
        "none": "hil_scenarios.devices.stages:NoStage",
        "grbl": "hil_scenarios.devices.stages:GrblStageFactory",
        "hil": "hil_scenarios.devices.stages:SerialStageFactory",
        "zaber": "hil_scenarios.devices.stages:ZaberStageFactory",
        "mock": "hil_scenarios.devices.stages:MockStageFactory",
    },
    plugin_methods=["move_to", "play_path", "poll", "stop_motion"],
    plugin_options=StageOptions,
)
FAULTS = ComponentRegistry[Any](
    _qualify_classes(
        "hil_simulators.faults",
        lost_frames="LostFrames",
        late_frames="LateFrames",
        repeated_frames="RepeatedFrames",
        corrupt_frames="CorruptFrames",
        stalled_processor="StalledProcessor",
        corrupt_bytes="CorruptBytes",
        split_bytes="SplitBytes",
        missing_bytes="MissingBytes",
        device_reset="DeviceReset",
        unplug="Unplug",
        stuck_leaf="StuckLeaf",
    ),
    requires_kind=True,
)
POWERS = ComponentRegistry[Any](
    _qualify_classes(
        "hil_controllers.hifu.power",
        none="NoHeating",
        constant="ConstantPower",
        pid="PidPower",
        model="ModelBasedPower",
        dose="DoseLimitedPower",
    ),
    plugin_methods=["wanted_c", "observe", "watts"],
    plugin_options=PowerOptions,
)
THERMOMETERS: ComponentRegistry[Thermometer] = ComponentRegistry(
    _qualify_classes(
        "hil_controllers.thermometry.thermometers",
        hybrid="HybridThermometer",
        paper="LinearModelThermometer",
        multi_baseline="MultiBaselineThermometer",
        uncorrected="UncorrectedThermometer",
    ),
    plugin_methods=["learn", "update"],
)
APERTURES = ComponentRegistry[Any](
    _qualify_classes(
        "hil_controllers.mlc.aperture_sequences",
        contour="ContourAperture",
        circle="CircularAperture",
        rectangle="RectangularAperture",
    )
)
