"""One timed process of timed_scores.py. Each library imports only what it needs, and evaluates off the clock."""

import gc
import json
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from zoo import ZOO, make_model, mean_return

RACE_EPISODES, FINAL_EPISODES = 20, 100
RACE_CHECKS = 40  # within the zoo's steps


@dataclass
class Entrant:
    recipe: str
    task: str
    seed: int
    evaluation_seed: int
    racing: bool  # stop at the first evaluation that reaches the goal
    out: str
    paused: float = 0.0

    def off_the_clock(self, function):
        def timed(*arguments):
            started = time.perf_counter()
            result = function(*arguments)
            self.paused += time.perf_counter() - started
            return result

        return timed

    def hotlap(self) -> dict:
        import hotlap
        from hotlap.evaluation.periodic import Evaluator

        tuned, last = ZOO[self.recipe], {}
        Evaluator.__call__ = self.off_the_clock(Evaluator.__call__)

        def go_on(metrics):
            last.update(metrics)
            return metrics.get("eval_return_mean", float("-inf")) < tuned.goal

        checks = {"eval_every": tuned.steps // RACE_CHECKS, "eval_episodes": RACE_EPISODES} if self.racing else {}
        agent = hotlap.train(
            self.recipe, seed=self.seed, out=self.out, device="cpu", quiet=True, callback=go_on, **checks
        )
        if self.racing:
            return {"steps": last["step"], "score": last["eval_return_mean"]}
        final = self.off_the_clock(lambda: hotlap.evaluate(agent, episodes=FINAL_EPISODES))()
        return {"steps": last["step"], "score": final["return_mean"]}

    def peer(self) -> dict:
        from stable_baselines3.common.callbacks import ConvertCallback

        tuned, model, log = ZOO[self.recipe], make_model(self.recipe, self.task, self.seed), [{"step": 0}]
        score = self.off_the_clock(lambda episodes: mean_return(model, self.task, self.evaluation_seed, episodes))
        started, last_score = time.perf_counter(), float("-inf")

        def after_updates():
            """As in hotlap, so that no step counts before it has been learned from."""
            nonlocal last_score
            step, logged, checked = model.num_timesteps, tuned.steps // 200, tuned.steps // RACE_CHECKS
            checking = self.racing and step // checked > log[-1]["step"] // checked
            if checking or step // logged > log[-1]["step"] // logged:
                returns = [episode["r"] for episode in model.ep_info_buffer]
                seconds = time.perf_counter() - started - self.paused
                mean = sum(returns) / len(returns) if returns else None
                log.append({"step": step, "seconds": seconds, "return_mean": mean, "steps_per_second": step / seconds})
            if checking:
                last_score = log[-1]["eval_return_mean"] = score(RACE_EPISODES)

        callback = ConvertCallback(lambda *_: last_score < tuned.goal)
        callback._on_rollout_start = after_updates
        Path(self.out).mkdir(parents=True)
        model.learn(tuned.steps, callback=callback).save(Path(self.out, "model"))
        if last_score < tuned.goal:
            after_updates()
        Path(self.out, "metrics.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in log[1:]))
        return {"steps": log[-1]["step"], "score": last_score if self.racing else score(FINAL_EPISODES)}


if __name__ == "__main__":
    entrant = Entrant(**json.loads(sys.argv[2]))
    print(json.dumps(getattr(entrant, sys.argv[1])() | {"paused": entrant.paused}))
    gc.freeze()  # for both, as hotlap's command does
