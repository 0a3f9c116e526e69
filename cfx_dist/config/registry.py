"""Every method's settings, by the name that a recipe gives as `method`."""

from cfx_dist.config.methods import (
    AutoencoderSettings,
    ClassifierTrainingSettings,
    ImageResidualSettings,
    JointSettings,
)
from cfx_dist.config.run import RunSettings

METHOD_SETTINGS: dict[str, type[RunSettings]] = {
    kind.model_fields["method"].default: kind
    for kind in (ClassifierTrainingSettings, AutoencoderSettings, JointSettings, ImageResidualSettings)
}
