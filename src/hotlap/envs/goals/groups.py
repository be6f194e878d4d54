"""The observation groups that hold the goals."""

from hotlap.envs.layouts import parts_of
from hotlap.envs.spec import Spec
from hotlap.errors import ConfigError

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
WITHOUT = "Any off-policy algorithm can train it without algo.her."


def goal_groups(spec: Spec) -> dict[str, str]:
    """Map each group of the desired goal to the same part of the achieved one, or refuse a spec that has none such."""
    layout = spec.observation_layout
    if not (isinstance(layout, dict) and {ACHIEVED, DESIRED} <= layout.keys()):
        raise ConfigError(
            f"algo.her needs a Gymnasium goal environment, whose observation is a Dict with '{ACHIEVED}' and "
            f"'{DESIRED}', such as gym:gymnasium_robotics:PointMaze_UMaze-v3. This one observes "
            f"{', '.join(map(repr, spec.observations))}. {WITHOUT}"
        )
    achieved, desired = (list(parts_of(layout[key], layout[key])) for key in (ACHIEVED, DESIRED))
    pairs = {name: ACHIEVED + name.removeprefix(DESIRED) for name in desired}
    if set(pairs.values()) != set(achieved):
        raise ConfigError(f"algo.her needs goals with the same parts, but they are {achieved} and {desired}.")
    for names in pairs.items():
        first, second = (spec.observations[name].model_dump(include={"shape", "classes", "start"}) for name in names)
        types = [spec.observations[name].dtype for name in names]
        if first != second or types[0] not in (types[1], "float32"):
            raise ConfigError(
                f"algo.her puts '{names[1]}' in the place of '{names[0]}', so they need the same space. They are "
                f"{second} of {types[1]} and {first} of {types[0]}."
            )
    return pairs
