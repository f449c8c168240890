"""The credentials for a store that this machine has and another may lack."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit


def portable_storage(system: Any, storage: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `storage` options, with what an S3 file system has found in this machine's variables and files.

    Credentials that renew themselves, such as a machine's role, would run out elsewhere, so they stay here.
    """
    if "s3" not in system.protocol:
        return dict(storage)
    from botocore.credentials import RefreshableCredentials
    from botocore.session import Session

    options, client = dict(storage), {"region_name": system.s3.meta.region_name, **storage.get("client_kwargs", {})}
    endpoint = system.s3.meta.endpoint_url
    if "endpoint_url" not in client and not (urlsplit(endpoint).hostname or "").endswith(".amazonaws.com"):
        options["endpoint_url"] = endpoint
    if not (system.anon or system.key or "aws_access_key_id" in client):
        found = Session(profile=storage.get("profile")).get_credentials()
        if found and not isinstance(found, RefreshableCredentials):
            options.pop("profile", None)
            options |= {"key": found.access_key, "secret": found.secret_key, "token": found.token}
    return options | {"client_kwargs": client}
