"""One timed process of scores.py. Each library imports only what it needs, and evaluates off the clock."""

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
        from hotlap.run.periodic import Evaluator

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
        tuned, model, log = ZOO[self.recipe], make_model(self.recipe, self.task, self.seed), []
        score = self.off_the_clock(lambda episodes: mean_return(model, self.task, self.evaluation_seed, episodes))
        started, scored = time.perf_counter(), {}

        def passed(every):
            return model.num_timesteps // every > (model.num_timesteps - tuned.envs) // every

        def go_on(*_):
            checking = self.racing and passed(tuned.steps // RACE_CHECKS)
            if checking or passed(tuned.steps // 200):
                returns = [episode["r"] for episode in model.ep_info_buffer]
                seconds = time.perf_counter() - started - self.paused
                mean = sum(returns) / len(returns) if returns else None
                log.append({"step": model.num_timesteps, "seconds": seconds, "return_mean": mean})
                log[-1]["steps_per_second"] = model.num_timesteps / seconds
            if checking:
                scored["score"] = log[-1]["eval_return_mean"] = score(RACE_EPISODES)
            return not checking or scored["score"] < tuned.goal

        model.learn(tuned.steps, callback=go_on).save(Path(self.out, "model"))
        Path(self.out, "metrics.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in log))
        return {"steps": model.num_timesteps, "score": scored["score"] if self.racing else score(FINAL_EPISODES)}


if __name__ == "__main__":
    entrant = Entrant(**json.loads(sys.argv[2]))
    print(json.dumps(getattr(entrant, sys.argv[1])() | {"paused": entrant.paused}))
    gc.freeze()  # for both, as hotlap's command does
