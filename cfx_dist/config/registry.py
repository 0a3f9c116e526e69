"""Every method's settings, by the name that a recipe gives as `method`."""

from cfx_dist.config import slides, thesis
from cfx_dist.config.methods import (
    AutoencoderSettings,
    ClassifierTrainingSettings,
    ImageResidualSettings,
    JointSettings,
)
from cfx_dist.config.run import RunSettings

METHOD_SETTINGS: dict[str, type[RunSettings]] = {
    kind.model_fields["method"].default: kind
    for kind in (
        ClassifierTrainingSettings,
        AutoencoderSettings,
        JointSettings,
        ImageResidualSettings,
        thesis.ThesisClassifierSettings,
        thesis.ThesisAutoencoderSettings,
        thesis.CaeSettings,
        thesis.VectorSettings,
        thesis.LatentClassifierSettings,
        thesis.LatentSpaceSettings,
        thesis.ThesisJointSettings,
        thesis.ThesisImageResidualSettings,
        slides.PlainAutoencoderSettings,
        slides.SupervisedAutoencoderSettings,
        slides.SearchSettings,
    )
}
