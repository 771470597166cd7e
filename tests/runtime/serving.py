"""The real server, in a process of its own on loopback."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

from openai import OpenAI


@contextmanager
def serving(model, *options, key=""):
    command = [sys.executable, "-m", "mobe_runtime", "serve", "--model", model, "--port", "0"]
    settings = {"env": os.environ | {"MOBE_API_KEY": key}, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "--threads", "1", *options], **settings) as process:
        try:
            url = re.search(r"http://\S+", process.stderr.readline())[0]
            with OpenAI(base_url=url, api_key=key or "none", max_retries=0, timeout=120) as client:
                yield SimpleNamespace(process=process, url=url, client=client)
        finally:
            process.kill()
