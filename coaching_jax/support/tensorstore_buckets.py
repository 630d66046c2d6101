"""Opens a bucket with TensorStore, for shards and checkpoints. It accepts fewer kinds of credentials than gcsfs."""

import functools
from typing import Any

_REQUESTS_AT_ONCE = 256  # 22,000 records a second, in runs of 8 that take 90 ms each
_UNKNOWN_CREDENTIALS = "Unexpected content of the JSON credentials file"
CREDENTIALS_ADVICE = (
    "TensorStore cannot use these credentials: it takes a user's login, a service account's key or a VM's own account, "
    "and neither impersonation nor an external account. Run `gcloud auth application-default login`, or point "
    "GOOGLE_APPLICATION_CREDENTIALS at a key."
)


@functools.cache
def open_store(url: str) -> Any:
    import tensorstore

    bucket, _, prefix = url.removeprefix("gs://").partition("/")
    spec = {"driver": "gcs", "bucket": bucket, "path": f"{prefix}/" if prefix else ""}
    context = tensorstore.Context({"gcs_request_concurrency": {"limit": _REQUESTS_AT_ONCE}})
    return tensorstore.KvStore.open(spec, context=context).result()


@functools.cache
def takes_credentials(url: str) -> bool:
    """Makes one request, to see whether TensorStore accepts the credentials. Any other failure is ignored here."""
    try:
        open_store(url).read(".probe").result()
    except ValueError as error:
        return _UNKNOWN_CREDENTIALS not in str(error)
    return True
