"""Export a policy with memory, and play an episode with onnxruntime alone. It needs the `export` extra.

Usage: python examples/deploy_onnx.py [STEPS]
"""

import json
import sys

import gymnasium as gym
import numpy as np
import onnxruntime


def train_and_export(steps):
    import hotlap  # only here: `play` runs on a machine without hotlap or PyTorch

    agent = hotlap.train("gym:CartPole-v1", steps=steps, model={"memory": "gru"})
    return hotlap.export(agent.folder, "onnx")


def play(path):
    session = onnxruntime.InferenceSession(path)
    about = json.loads(session.get_modelmeta().custom_metadata_map["hotlap"])
    shapes = {each["name"]: each["shape"] for each in about["inputs"]}

    env = gym.make("CartPole-v1")
    obs, _ = env.reset(seed=0)
    state = np.zeros((1, *shapes["recurrent_state"]), np.float32)  # every episode starts from zeros
    total, done = 0.0, False
    while not done:
        action, state = session.run(["action", "next_recurrent_state"], {"obs": obs[None], "recurrent_state": state})
        obs, reward, terminated, truncated, _ = env.step(action[0])
        total, done = total + reward, terminated or truncated
    return total


if __name__ == "__main__":
    print("return:", play(train_and_export(int(sys.argv[1]) if sys.argv[1:] else 50_000)))
