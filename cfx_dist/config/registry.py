"""Every method, by the name that a recipe gives as `method`. Nothing is imported until it is asked for."""

from pkgutil import resolve_name
from typing import Any

from cfx_dist.errors import UserError, suggest

METHODS = {  # its settings, and its implementation
    "classifier": ("config.methods:ClassifierTrainingSettings", "methods.supervised:Supervised"),
    "autoencoder": ("config.methods:AutoencoderSettings", "methods.autoencoder:Reconstruction"),
    "joint": ("config.methods:ResidualSettings", "methods.residual:Residual"),
    "image-residual": ("config.methods:ImageResidualSettings", "methods.residual:Residual"),
    "repair": ("config.methods:RepairSettings", "repairing.finetuning:Repair"),
    "thesis-classifier": ("papers.settings:ThesisClassifierSettings", "methods.supervised:Supervised"),
    "thesis-autoencoder": ("papers.settings:ThesisAutoencoderSettings", "papers.autoencoder:FlatReconstruction"),
    "thesis-cae": ("papers.settings:ImageSpaceSettings", "papers.conditional:PixelSpaceConditional"),
    "vector-cae": ("papers.settings:VectorSettings", "papers.conditional:VectorCae"),
    "thesis-latent-classifier": ("papers.settings:LatentClassifierSettings", "papers.autoencoder:LatentClassifier"),
    "thesis-latent": ("papers.settings:LatentSpaceSettings", "papers.conditional:LatentSpaceConditional"),
    "thesis-joint": ("papers.settings:ImageSpaceSettings", "papers.conditional:PixelSpaceConditional"),
    "thesis-image-residual": ("papers.settings:FrozenImageSpaceSettings", "papers.conditional:PixelSpaceConditional"),
    "plain-autoencoder": ("papers.settings:DenoisingSettings", "papers.autoencoder:FlatReconstruction"),
    "supervised-autoencoder": ("papers.settings:SupervisedSettings", "papers.autoencoder:SupervisedAutoencoder"),
    "prototype-search": ("papers.settings:SearchSettings", "papers.prototype_search:PrototypeSearch"),
}
NETWORKS = dict.fromkeys(["thesis", "thesis-latent", "supervised-autoencoder"], "papers.nets:build_classifier")
"""The factory of each `network` that is neither in `nets` nor in timm."""
ENGINES = {".safetensors": "papers.prototype_search:StoredSearch"}
"""What opens each kind of exported file that is not ONNX."""
EXPORTED_FILES = ("search.safetensors", "model.onnx")


def load(entry: str) -> Any:
    return resolve_name(f"cfx_dist.{entry}")


def settings_class(method: object) -> Any:
    if str(method) not in METHODS:
        raise UserError(f"method={method}: a recipe must name its method. {suggest(str(method), METHODS)}")
    return load(METHODS[str(method)][0])


def method_class(method: str) -> Any:
    return load(METHODS[method][1])
