"""A standalone Spark cluster and an S3 server on loopback, for runs in programs of their own."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from urllib.request import urlopen

import psutil
import pyspark
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import WSGIRequestHandler, make_server

SPARK_HOME = Path(pyspark.__file__).parent
HOST = "127.0.0.1"
QUICK_JVM = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"


def free_port():
    with socket.socket() as free:
        free.bind((HOST, 0))
        return free.getsockname()[1]


def wait_for(condition, what, seconds=180):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        with suppress(OSError):
            if found := condition():
                return found
        time.sleep(0.3)
    raise TimeoutError(f"waited in vain for {what}")


def family(process):
    with suppress(psutil.Error):
        return [parent := psutil.Process(process.pid), *parent.children(recursive=True)]
    return []


def kill(process):
    for each in family(process):
        with suppress(psutil.Error):
            each.kill()
    process.wait()


class _Quiet(WSGIRequestHandler):
    def log(self, *_):
        pass


class Store:
    """An S3 server that counts the bytes which each of the cluster's processes sends and gets."""

    def __init__(self, owner_of):
        self.sent, self.got, self.keys = Counter(), Counter(), set()
        self.after_upload = lambda owner: None
        self._owner_of, self._moto = owner_of, DomainDispatcherApplication(create_backend_app)
        self._server = make_server(HOST, 0, self._serve, threaded=True, request_handler=_Quiet)
        self.endpoint = f"http://{HOST}:{self._server.port}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def _serve(self, request, start_response):
        owner = self._owner_of(request["REMOTE_PORT"])
        body = b"".join(self._moto(request, start_response))
        self.sent[owner] += (size := int(request.get("CONTENT_LENGTH") or 0))
        self.got[owner] += len(body)
        self.keys.add(request.get("HTTP_AUTHORIZATION", "").partition("Credential=")[2].partition("/")[0])
        if size and request["REQUEST_METHOD"] == "PUT":
            self.after_upload(owner)
        return [body]

    def stop(self):
        self._server.shutdown()


class Cluster:
    """A master and two workers. They know nothing of the store, and cannot see the driver's folder."""

    def __init__(self, folder):
        self.folder, self.driver_folder, self.processes = folder, folder / "driver", {}
        self.driver_folder.mkdir()
        self.store = Store(self._owner_of)
        self._no_store = socket.socket()  # where a worker ends up that was not told the endpoint
        self._no_store.bind((HOST, 0))

    def start_master_and_workers(self):
        port, self._page = free_port(), free_port()
        self.master = f"spark://{HOST}:{port}"
        self._daemon("master", "master.Master", "--port", port, "--webui-port", self._page)
        for name in ("one", "two"):
            self.start_worker(name)

    def start_worker(self, name):
        options = "--webui-port", free_port(), "--cores", 1, "--memory", "1g", "--work-dir", self.folder / name / "work"
        self._daemon(name, "worker.Worker", *options, self.master)

    def start_connect_server(self, *options):
        """Return the address of a new Spark Connect server, which gets these options of `spark-submit`."""
        port, server = free_port(), "org.apache.spark.sql.connect.service.SparkConnectServer"
        binding = [f"--conf=spark.connect.grpc.binding.{each}" for each in (f"address={HOST}", f"port={port}")]
        command = [SPARK_HOME / "bin/spark-submit", *options, *binding, "--class", server, "spark-internal"]
        self.start_hidden("connect", command, PYSPARK_PYTHON=sys.executable, POLARS_MAX_THREADS="1")
        wait_for(lambda: socket.create_connection((HOST, port)).close() or True, "the Connect server")
        return f"sc://{HOST}:{port}"

    def await_workers(self):
        def alive():
            with urlopen(f"http://{HOST}:{self._page}/json/") as answer:
                return json.load(answer)["aliveworkers"] == 2

        wait_for(alive, "two workers")

    def start(self, name, command, folder, **variables):
        """Start a process with its own temporary folder, and its output in `NAME.log`."""
        (folder / "tmp").mkdir(parents=True, exist_ok=True)
        dropped = ("AWS_", "SPARK_", "PYSPARK_")
        environment = {name: value for name, value in os.environ.items() if not name.startswith(dropped)} | {
            "AWS_ENDPOINT_URL": f"http://{HOST}:{self._no_store.getsockname()[1]}",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": HOST,
            "JAVA_TOOL_OPTIONS": QUICK_JVM,
            "SPARK_HOME": str(SPARK_HOME),
            "SPARK_LOCAL_IP": HOST,
            "SPARK_LOCAL_DIRS": str(folder / "tmp"),
            "SPARK_SCALA_VERSION": "2.13",
            "TMPDIR": str(folder / "tmp"),
        }
        with (self.folder / f"{name}.log").open("ab") as log:
            self.processes[name] = subprocess.Popen(
                list(map(str, command)), cwd=folder, env=environment | variables, stdout=log, stderr=log
            )
        return self.processes[name]

    def start_hidden(self, name, command, **variables):
        """Start a process for which the driver's folder is empty, where the system can arrange that."""
        hide = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', str(self.driver_folder)]
        can_hide = sys.platform == "linux" and not subprocess.run([*hide, "true"], capture_output=True).returncode
        return self.start(name, [*hide * can_hide, *command], self.folder / name, **variables)

    def log(self, name):
        return (self.folder / f"{name}.log").read_text(errors="replace")

    def stop(self):
        for process in self.processes.values():
            kill(process)
        self.store.stop()
        self._no_store.close()

    def _daemon(self, name, kind, *options):
        command = SPARK_HOME / "bin/spark-class", f"org.apache.spark.deploy.{kind}", "--host", HOST, *options
        self.start_hidden(name, command, SPARK_MASTER_OPTS="-Dspark.master.rest.enabled=false")

    def _owner_of(self, port):
        for name, process in list(self.processes.items()):
            for each in family(process):
                with suppress(psutil.Error):
                    if "java" not in each.name() and any(c.laddr.port == port for c in each.net_connections("tcp4")):
                        return name
        return "test"
