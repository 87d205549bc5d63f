"""An OpenEnv server for a walk whose length the seed picks. Its arguments are a socket and its sessions."""

import socket
import sys

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Stride(Action):
    length: int


class Place(Observation):
    text: str
    legal_actions: list[int]


class Walk(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, episode_id=None, **kwargs):
        self.left = 3 + seed % 3
        return self.place()

    def step(self, action, timeout_s=None, **kwargs):
        self.left -= action.length
        return self.place()

    def place(self):
        reward = 0.0 if self.left > 0 else 1.0 if self.left == 0 else 0.5
        return Place(text=f"{self.left} left", legal_actions=[1, 2], done=self.left <= 0, reward=reward)


app = create_fastapi_app(Walk, Stride, Place, max_concurrent_envs=int(sys.argv[2]))
uvicorn.Server(uvicorn.Config(app, log_level="error")).run([socket.socket(fileno=int(sys.argv[1]))])
