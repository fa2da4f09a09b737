"""The `[grafana]` section of the configuration."""

from pydantic import BaseModel, ConfigDict, Field, FilePath, SecretStr


class GrafanaOptions(BaseModel):
    """Which Grafana gets the dashboards, and how it reaches Tailwatch."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, hide_input_in_errors=True)

    url: str | None = None
    """Grafana's address, with its sub-path if it has one. When set, the service provisions it at start-up."""

    token: SecretStr | None = None
    """A service account token. Editor is enough for the dashboards; the data source needs Admin."""

    token_file: FilePath | None = None
    """A file that holds `token`."""

    user: str | None = None
    """A user to sign in as, for a Grafana so new that it has no service account yet."""

    password: SecretStr | None = None
    """That user's password."""

    password_file: FilePath | None = None
    """A file that holds `password`."""

    tailwatch_url: str | None = None
    """Where Grafana's server, not the browser, reaches Tailwatch, if that is not `public_url` or the service's own
    address. In a container, localhost is Grafana itself."""

    folder: str = Field(default="Tailwatch", min_length=1)
    """The title of the dashboards' folder, when it is first made."""

    datasource: bool = True
    """Install the data source too. Turn it off where an administrator has installed it and the token is an Editor's."""

    plugins: bool = True
    """Turn it off where Grafana may have no plugins: only the Prometheus dashboard is then installed."""

    overwrite: bool = False
    """Replace dashboards that were edited in Grafana. Off, because that erases someone's work."""

    ca_file: FilePath | None = None
    """A file of certificate authorities to trust, for a Grafana with a private certificate."""

    timeout_seconds: float = Field(default=15.0, gt=0)
    """The limit on each request. A busy Grafana can take several seconds to save a dashboard."""
