"""SeaweedFS and Azurite on loopback, with dummy keys and telemetry off.

`python -m tests.stores.servers FOLDER` starts both, prints the variables that point at them, and
stops them at SIGTERM. JAXCKPT_WEED and JAXCKPT_AZURITE name the programs.
"""

import base64
import contextlib
import email.utils
import hmac
import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

HOST = "127.0.0.1"
BUCKET = "checkpoints"
ACCOUNT, SECRET = "dummy", "dummy-secret"
_WITHOUT_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_ports(count):
    """Choose below the range of outgoing connections, so that none takes a port in a restart."""
    ports = []
    for port in random.SystemRandom().sample(range(20000, 32000), 100):
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind((HOST, port))
            ports.append(port)
        if len(ports) == count:
            return ports
    raise OSError("There are no free ports")


def s3_variables(port):
    return {
        "AWS_ENDPOINT_URL": f"http://{HOST}:{port}",
        "AWS_ALLOW_HTTP": "true",
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": ACCOUNT,
        "AWS_SECRET_ACCESS_KEY": SECRET,
    }


def azure_variables(port):
    return {
        "AZURE_STORAGE_ENDPOINT": f"http://{HOST}:{port}/{ACCOUNT}",
        "AZURE_ALLOW_HTTP": "true",
        "AZURE_STORAGE_ACCOUNT_NAME": ACCOUNT,
        "AZURE_STORAGE_ACCOUNT_KEY": base64.b64encode(SECRET.encode()).decode(),
    }


def google_variables(port):
    account = {
        "gcs_base_url": f"http://{HOST}:{port}",
        "disable_oauth": True,
        "client_email": ACCOUNT,
        "private_key": SECRET,
        "private_key_id": ACCOUNT,
    }
    return {"GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(account), "GOOGLE_ALLOW_HTTP": "true"}


class Server:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)

    def start(self):
        with open(self.folder / "log", "ab") as log:
            self.process = subprocess.Popen(
                self.command, cwd=self.folder, env=self.environment, stdout=log, stderr=log
            )
        deadline = time.monotonic() + 120
        while True:
            try:
                return self.prepare()
            except Exception as error:
                if time.monotonic() > deadline or self.process.poll() is not None:
                    self.kill()
                    log = (self.folder / "log").read_text(errors="replace")
                    raise RuntimeError(f"The server did not start:\n{log[-2000:]}") from error
                time.sleep(0.2)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()


class SeaweedFS(Server):
    def __init__(self, folder):
        super().__init__(folder)
        parts = ("s3", "filer", "master", "volume")
        options = [f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
        self.ports = dict(zip(options, free_ports(8), strict=True))
        keys = [{"accessKey": ACCOUNT, "secretKey": SECRET}]
        identity = {"name": ACCOUNT, "credentials": keys, "actions": ["Admin"]}
        (self.folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        self.environment = {"HOME": str(self.folder)}
        # Left alone, it advertises and binds the machine's outer address.
        self.command = [
            os.environ["JAXCKPT_WEED"], "server", "-dir=.", f"-ip={HOST}", f"-ip.bind={HOST}",
            "-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=2000",
            "-volume.max=200", "-filer", "-filer.localSocket=filer.sock", "-s3",
            "-s3.config=s3.json", "-s3.port.iceberg=0", "-s3.localSocket=s3.sock",
            *(f"-{option}={port}" for option, port in self.ports.items()),
        ]  # fmt: skip
        self.variables = s3_variables(self.ports["s3.port"])

    def prepare(self):
        """Make the bucket, by storing a file too large to be kept without a volume server."""
        url = f"http://{HOST}:{self.ports['filer.port']}/buckets/{BUCKET}/ready"
        socket.create_connection((HOST, self.ports["s3.port"])).close()
        _WITHOUT_PROXY.open(
            urllib.request.Request(url, bytes(1 << 16), method="PUT"), None, 30
        ).close()


class Azurite(Server):
    def __init__(self, folder):
        super().__init__(folder)
        (port,) = free_ports(1)
        self.variables = azure_variables(port)
        accounts = f"{ACCOUNT}:{self.variables['AZURE_STORAGE_ACCOUNT_KEY']}"
        self.environment = {"PATH": os.environ["PATH"], "AZURITE_ACCOUNTS": accounts}
        self.command = [
            os.environ["JAXCKPT_AZURITE"], "--blobHost", HOST, "--blobPort", str(port),
            "--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck", "--silent",
        ]  # fmt: skip

    def prepare(self):
        """Make the container, with a request that is signed by Azure's Shared Key scheme."""
        headers = {"x-ms-date": email.utils.formatdate(usegmt=True), "x-ms-version": "2023-11-03"}
        lines = [f"{name}:{value}" for name, value in headers.items()]
        resource = f"/{ACCOUNT}/{ACCOUNT}/{BUCKET}\nrestype:container"
        text = "\n".join(["PUT", *[""] * 11, *lines, resource])
        signature = base64.b64encode(hmac.digest(SECRET.encode(), text.encode(), "sha256"))
        headers["Authorization"] = f"SharedKey {ACCOUNT}:{signature.decode()}"
        url = f"{self.variables['AZURE_STORAGE_ENDPOINT']}/{BUCKET}?restype=container"
        _WITHOUT_PROXY.open(
            urllib.request.Request(url, None, headers, method="PUT"), None, 30
        ).close()


def main(folder):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with SeaweedFS(f"{folder}/s3") as s3, Azurite(f"{folder}/azure") as azure:
        urls = {"JAXCKPT_S3_URL": f"s3://{BUCKET}", "JAXCKPT_AZURE_URL": f"az://{BUCKET}"}
        for name, value in (s3.variables | azure.variables | urls).items():
            print(f"export {name}={value}")
        print("# ready", flush=True)
        while True:
            signal.pause()


if __name__ == "__main__":
    main(sys.argv[1])
