"""The config.yaml of a run folder."""

from hotlap.config.overrides import dump_yaml, read_yaml
from hotlap.config.run_config import RunConfig
from hotlap.settings import validate
from hotlap.store.files import written_atomically
from hotlap.store.folder import CONFIG, RunFolder
from hotlap.store.migration import migrate_settings


def read_config(folder: RunFolder) -> RunConfig:
    """Read a run's config. This imports nothing, so the settings of a user's algorithm are left unchecked."""
    return validate(RunConfig, migrate_settings(read_yaml(folder.path / CONFIG)))


def write_config(folder: RunFolder, config: RunConfig) -> None:
    values = config.model_dump(mode="json")
    if config.stage is None:
        del values["stage"], values["earlier"]
    # These have no one value to resolve to: transitions need no segment, each image has its own layout,
    # collectors' cores depend on where they run, and only the start of a branch has a replay buffer to keep.
    for stage in (values, *values.get("earlier", {}).values()):
        for section, key in (
            (stage.get("algo", {}), "segment"),
            (stage.get("model", {}).get("cnn", {}), "channels"),
            (stage, "worker_cores"),
            (stage, "keep_replay"),
        ):
            if section.get(key) == "auto":
                del section[key]
    with written_atomically(folder.path / CONFIG) as draft:
        draft.write_text(dump_yaml(values), encoding="utf-8")
