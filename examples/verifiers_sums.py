"""A verifiers taskset of small sums, with two rewards and a metric."""

import verifiers.v1 as vf

__all__ = ["Sums"]


class SumData(vf.TaskData):
    answer: str


class Sum(vf.Task[SumData]):
    @vf.reward(weight=1.0)
    async def correct(self, trace):
        return float(self.data.answer in trace.last_reply)

    @vf.reward(weight=0.25)
    async def brief(self, trace):
        return 1 / max(1, len(trace.last_reply.split()))

    @vf.metric
    async def characters(self, trace):
        return float(len(trace.last_reply))


class SumsConfig(vf.TasksetConfig):
    split: str = "train"


class Sums(vf.Taskset[Sum, SumsConfig]):
    def load(self):
        for first in range(10, 50) if self.config.split == "train" else range(50, 54):
            for second in range(1, 6):
                data = SumData(prompt=f"What is {first} + {second}?", answer=str(first + second))
                yield Sum(data, self.config.task)
