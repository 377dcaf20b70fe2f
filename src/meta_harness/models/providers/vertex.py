"""Google's Vertex AI: Claude through rawPredict or, with `api = "chat"`, Gemini and the other models."""

from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import quote

from meta_harness.core.extras import needs_extra
from meta_harness.models.endpoint import CloudAccess, Post
from meta_harness.models.faults import TransientError
from meta_harness.models.providers import ProviderSpec
from meta_harness.models.providers.anthropic import MessagesDialect, for_cloud
from meta_harness.models.providers.openai import ChatDialect

_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
_ADVICE = "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS."
_HOSTS = {"global": "aiplatform", "us": "aiplatform.us.rep", "eu": "aiplatform.eu.rep"}


class VertexAccess(CloudAccess):
    @staticmethod
    def default_url(model: Mapping[str, Any]) -> str:
        region = model["region"]
        return f"https://{_HOSTS.get(region, f'{region}-aiplatform')}.googleapis.com/v1"

    @staticmethod
    def price_factor(name: str, region: str | None) -> float:
        """The price list has the global endpoint's prices. Claude costs a tenth more at any other."""
        return 1.1 if "claude-" in name and region != "global" else 1

    def _route(self, path: str, post: Post) -> Post:
        root = f"{self._base_url}/projects/{self._model['project']}/locations/{self._model['region']}"
        if not path.endswith("/messages"):
            return post._replace(url=f"{root}/endpoints/openapi{path}")
        name = quote(self._model["name"], safe="@")
        method = "streamRawPredict" if post.body.get("stream") else "rawPredict"
        return for_cloud(post)._replace(url=f"{root}/publishers/anthropic/models/{name}:{method}")

    def _log_in(self) -> Callable[[str, bytes], dict[str, str]]:
        with needs_extra("vertex", "Vertex AI"):
            import google.auth
            from google.auth.exceptions import GoogleAuthError, TransportError
            from google.auth.transport.requests import Request
        credentials: Any = None

        def authorize(url: str, data: bytes) -> dict[str, str]:
            nonlocal credentials
            try:
                credentials = credentials or google.auth.default(scopes=[_SCOPE])[0]
                if not credentials.valid:
                    credentials.refresh(Request())
            except GoogleAuthError as error:
                if isinstance(error, TransportError) or error.retryable:
                    raise TransientError(
                        f"no token from Google: {self.redact(str(error))}", "unreachable"
                    ) from None
                raise self._no_login(error, _ADVICE) from None
            return self._bearer(credentials.token)

        return authorize


PROVIDER = ProviderSpec(
    url="https://aiplatform.googleapis.com/v1",
    env_prefix="GOOGLE",
    dialects={"messages": MessagesDialect, "chat": ChatDialect},
    sdk="anthropic",
    cache_write_factor=1.25,
    cache_write_1h_factor=2,
    compiles_schemas=True,
    cloud=VertexAccess,
    requirements=("google-auth[requests]>=2.63",),
)
