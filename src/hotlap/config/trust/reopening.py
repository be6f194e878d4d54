"""What a saved run may use when it is opened again.

Anyone may have written its folder. So code, a target's arguments and an address are used only if they are harmless,
if the user's record shows that they trained this run with them, or if the call itself names them.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from hotlap.config.inputs import Inputs
from hotlap.config.modules import SETTINGS, Modules, importable_names
from hotlap.config.run_config import RunConfig
from hotlap.config.saved import read_config
from hotlap.config.targets import Target, names_no_code, resolve_target
from hotlap.config.trust import record
from hotlap.config.trust.refusal import refusal
from hotlap.distributed.group import SINGLE_LEARNER, LearnerGroup
from hotlap.errors import ConfigError
from hotlap.store.folder import RunFolder


def entries_of(config: RunConfig, target: Target) -> list[record.Entry]:
    """Return what the record must hold for a run of this config to open without anything being named."""
    entries: list[record.Entry] = list(importable_names(config, SETTINGS).items())
    for env in (config.env, config.imitation_env) if config.imitate else (config.env,):
        if (config.target is not None and not names_no_code(config.target)) or target.needing_trust(env):
            entries.append(("target", config.target, env))
    entries += [("cluster", config.cluster)] * _is_address(config.cluster)
    entries += [("eval_env", config.eval_env)] * _imports_eval_env(config)
    return entries + [entry for stage in config.earlier_stages().values() for entry in entries_of(stage, target)]


class Reopening:
    """Ask for each part that the command needs, and then call `require_trust`, so that one refusal names them all."""

    def __init__(self, folder: RunFolder, command: str, group: LearnerGroup = SINGLE_LEARNER) -> None:
        self.saved, self._folder, self._command = read_config(folder), folder, command
        self._marker, self._group = folder.read_marker(), group
        self._unnamed: dict[str, Any] = {}
        self._target: Target | None = None
        self.inherited: Mapping[str, Any] = {}  # the saved `env.*` settings that the target gets

    def ask_target(self, given: object, env: Mapping[str, Any]) -> None:
        """Ask to make the run's environment. `given` and `env` are the target and the `env.*` settings in the call."""
        saved = self.saved
        known = self._knows("target", saved.target, saved.env)
        if given is None and saved.target is None:
            raise ConfigError(
                "This run was trained on a function that can't be imported by name. Pass it again from Python: "
                "hotlap.resume(run, make_env) or hotlap.evaluate(agent, make_env)."
            )
        if given is None and not (known or names_no_code(str(saved.target))):
            self._unnamed |= {"target": saved.target} | _part("env", beyond(saved.env, env))
            return
        target = self._target = resolve_target(saved.target if given is None else given)
        if target.name == saved.target:
            target.inputs = Inputs.of(self._folder)
        elif self._command == "resume" and (saved.data or saved.earlier):  # Its data holds for any target.
            target.inputs = Inputs.of(self._folder).only("data")
        self.inherited = target.inherited(saved, self._marker.defaults, resuming=self._command == "resume")
        if not known and (unnamed := beyond(target.needing_trust(self.inherited), env)):
            self._unnamed |= ({} if given is None else {"target": target.name}) | {"env": unnamed}

    def ask_imitation(self, env: Mapping[str, Any]) -> None:
        """Ask to make the imitation's environment. `env` is `imitate.env.*` in the call."""
        if self.saved.imitate:
            self._ask_env("imitate.env", self.saved.imitation_env, self.saved.imitate.env, env)

    def ask_earlier_env(self, stage: RunConfig, env: Mapping[str, Any]) -> None:
        """Ask to make an earlier stage's environment. `env` has those of its settings that the call names."""
        self._ask_env(f"earlier.{stage.stage}.env", stage.env, stage.env, env)

    def _ask_env(self, key: str, whole: Mapping[str, Any], own: Mapping[str, Any], named: Mapping[str, Any]) -> None:
        if not self._knows("target", self.saved.target, whole):
            self._unnamed |= _part(key, beyond(self._target.needing_trust(own) if self._target else own, named))

    def ask_modules(self, given: Modules, roles: Iterable[str], earlier: RunConfig | None = None) -> None:
        """Ask to import the code of those roles that the call doesn't give, for the last stage or an earlier one."""
        for role, name in importable_names(earlier or self.saved, roles).items():
            if getattr(given, role) is None and not self._knows(role, name):
                self._unnamed[
                    role if earlier is None else ".".join(["earlier", str(earlier.stage), *SETTINGS[role]])
                ] = name

    def ask_eval_env(self) -> None:
        if _imports_eval_env(self.saved) and not self._knows("eval_env", self.saved.eval_env):
            self._unnamed["eval_env"] = self.saved.eval_env

    def ask_cluster(self) -> None:
        if _is_address(self.saved.cluster) and not self._knows("cluster", self.saved.cluster):
            self._unnamed["cluster"] = self.saved.cluster

    def require_trust(self) -> None:
        if self._unnamed:
            raise refusal(self._command, self._folder.path, self._unnamed)

    @property
    def target(self) -> Target:
        self.require_trust()
        assert self._target is not None
        return self._target

    def _knows(self, *entry: Any) -> bool:
        """Ask the first learner, as only its machine has the record."""
        return self._group.broadcast(lambda: record.knows(self._marker.id, entry))


def _imports_eval_env(config: RunConfig) -> bool:
    return config.eval_env is not None and not (names_no_code(config.eval_env) or config.eval_env.startswith("<"))


def _is_address(cluster: str | None) -> bool:
    return cluster not in (None, "local")


def beyond(saved: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the saved settings that are left when the given ones are merged over them."""
    left = {}
    for key, value in saved.items():
        if key not in given:
            left[key] = value
        elif isinstance(value, Mapping) and isinstance(given[key], Mapping):
            left |= _part(key, beyond(value, given[key]))
    return left


def _part(key: str, settings: dict[str, Any]) -> dict[str, Any]:
    return {key: settings} if settings else {}
