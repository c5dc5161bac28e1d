"""Drive simulated robots at 30 Hz against the server of app.py, and report the age of each action.

A robot never waits for the server. It sends every set of frames, and moves by the newest action that is still fresh.
"""

import argparse
import asyncio
import contextlib
import itertools
import statistics
import time

import numpy as np

import packcall
from client import BLOCKS, DEADLINE_SECONDS, photograph

TICK_SECONDS = 1 / 30
# An action is the distance to cover in this time.
ACTION_SECONDS = 0.1
CAMERAS = ("left", "right", "overhead")
PASSING = packcall.DeadlineExceeded, packcall.Unavailable, packcall.OutcomeUnknown


class Robot:
    def __init__(self, name: str) -> None:
        self.name = name
        self.gripper, self.move = np.full(2, 0.5, np.float32), np.zeros(2, np.float32)
        # When the frames were taken that `move` answers.
        self.seen_at = 0.0
        self.ages: list[float] = []
        self.superseded = self.lost = self.blocks_reached = 0

    async def drive(self, client: packcall.aio.Client, seconds: float) -> None:
        noise, colours = np.random.default_rng(0), itertools.cycle(BLOCKS)
        colour, asking = next(colours), set()
        await self.meet_policy(client)
        self.started_at = time.monotonic()
        while (now := time.monotonic()) < self.started_at + seconds:
            if self.is_forgotten:  # The server has restarted.
                with contextlib.suppress(*PASSING):
                    await self.meet_policy(client)
            frames = {camera: packcall.Jpeg(photograph(self.gripper, noise), quality=75) for camera in CAMERAS}
            answer = self.step(frames, np.concatenate([self.gripper, self.move]), f"Pick up the {colour} block")
            asking = {task for task in asking if not task.done()} | {asyncio.create_task(self.take(answer, now))}
            if now - self.seen_at < DEADLINE_SECONDS:  # A late action is worse than none.
                self.gripper = self.gripper + self.move * (TICK_SECONDS / ACTION_SECONDS)
            if np.linalg.norm(self.gripper - BLOCKS[colour]) < 0.03:
                colour, self.blocks_reached = next(colours), self.blocks_reached + 1
            await asyncio.sleep(TICK_SECONDS - (time.monotonic() - self.started_at) % TICK_SECONDS)
        await asyncio.gather(*asking)

    async def meet_policy(self, client: packcall.aio.Client) -> None:
        policy = await client.call("Policy", self.name)
        self.step, self.is_forgotten = policy.step.options(latest=True, timeout=DEADLINE_SECONDS), False

    async def take(self, answer, seen_at: float) -> None:
        try:
            move = await answer
        except packcall.Superseded:
            self.superseded += 1
        except packcall.StaleRef:
            self.is_forgotten = True
        except PASSING:
            self.lost += 1
        else:
            now = time.monotonic()
            self.ages.append(now - seen_at)
            print(f"{now - self.started_at:6.2f} s  {self.name}  {1000 * (now - seen_at):.1f} ms old", flush=True)
            if seen_at > self.seen_at:
                self.move, self.seen_at = move, seen_at

    def summary(self) -> str:
        ages = [1000 * age for age in self.ages] or [float("nan")]
        return (
            f"{self.name}: {len(self.ages)} actions, {statistics.median(ages):.1f} ms old at the median and "
            f"{max(ages):.1f} at most; {self.superseded} superseded, {self.lost} lost; "
            f"{self.blocks_reached} blocks reached"
        )


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("robots", nargs="*", default=["arm-1", "arm-2", "arm-3", "arm-4"])
    parser.add_argument("--server", default="127.0.0.1:50051")
    parser.add_argument("--seconds", type=float, default=10)
    arguments = parser.parse_args()
    robots = [Robot(name) for name in arguments.robots]
    async with packcall.aio.connect(arguments.server, timeout=10) as client:
        await asyncio.gather(*(robot.drive(client, arguments.seconds) for robot in robots))
    print(*(robot.summary() for robot in robots), sep="\n")


if __name__ == "__main__":
    try:
        asyncio.run(main())
    except packcall.PackcallError as error:
        raise SystemExit(f"{type(error).__name__}: {error}") from None
