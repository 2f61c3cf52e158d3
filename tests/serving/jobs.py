"""A model server that is started as a user would, and called through the `openai` package."""

import contextlib
import json
import re
import sys

import openai
from support import service


class Job:
    def __init__(self, mpirun, endpoint):
        self.mpirun, self.endpoint, found = mpirun, endpoint, json.loads(endpoint.read_text())
        self.model, self.client = found["model"], openai.OpenAI(base_url=found["url"], api_key=found["token"])
        self.client.max_retries, self.client.timeout = 0, 200

    def complete(self, prompt, max_tokens=8, temperature=0, stream=False, **fields):
        return self.client.completions.create(
            model=self.model,
            prompt=prompt,
            max_tokens=max_tokens,
            temperature=temperature,
            stream=stream,
            extra_body=fields,
        )

    def chat(self, text, max_tokens=16, temperature=0, **fields):
        messages = [{"role": "user", "content": text}]
        return self.client.chat.completions.create(
            model=self.model, messages=messages, max_tokens=max_tokens, temperature=temperature, **fields
        )

    def metric(self, name):
        text = self.client.get(str(self.client.base_url.join("/metrics")), cast_to=str)
        return float(re.search(rf"^treedecode_{name} (\S+)", text, re.MULTILINE)[1])


@contextlib.contextmanager
def model_server(directory, ranks, model, *flags, **keywords):
    with service(directory, ranks, f"--model={model}", *flags, **keywords) as (mpirun, endpoint):
        job = Job(mpirun, endpoint)
        with job.client:
            try:
                yield job
            except BaseException:
                mpirun.terminate()
                print(mpirun.communicate(timeout=60)[0], file=sys.stderr)
                raise


def cached_tokens(answer):
    return answer.usage.prompt_tokens_details.cached_tokens
