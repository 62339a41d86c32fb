"""Incident services, such as PagerDuty, where a recovery must resolve the alert that it follows.

By default, Apprise's plugins trigger a new alert for every message, or derive the alert's key from
the message's text.
"""

from typing import Any, Self
from urllib.parse import parse_qs

# By URL scheme: the plugin's attribute for the key that identifies an alert.
_KEY_ATTRIBUTES = frozendict(
    amonit="alias",
    firehydrant="dedup",
    goalerts="dedup",
    ilert="dedup",
    incidentio="dedup",
    jira="alias",
    opsgenie="alias",
    opsimates="dedup",
    pagerduty="dedup",
    pagertree="thirdparty",
    signl4="external_id",
    splunk="entity_id",
    squadcast="dedup",
    teampager="dedup",
)
# These plugins close an alert by the ID that its creation returned, which must survive a restart.
STATEFUL_URL_PREFIXES = ("opsgenie://", "jira://")


class IncidentService:
    """Sets the alert key of an Apprise `plugin`. An action or key in its `url` takes precedence."""

    def __init__(self, plugin: Any, url: str, key_attribute: str) -> None:
        self._plugin = plugin
        self._key_attribute = key_attribute
        splunk_default_key = f"{plugin.app_id}/{getattr(plugin, 'routing_key', '')}"
        self._has_fixed_key = getattr(plugin, key_attribute) not in (None, "", splunk_default_key)
        if "action" not in parse_qs(url.partition("?")[2].lower()):
            plugin.action = "map"  # A success resolves, and a failure or warning triggers.

    @classmethod
    def from_plugin(cls, plugin: Any, url: str) -> Self | None:
        """Return None unless `plugin` is that of an incident service."""
        for scheme in plugin.schemas() & _KEY_ATTRIBUTES.keys():
            return cls(plugin, url, _KEY_ATTRIBUTES[scheme])
        return None

    def set_alert_key(self, alert_key: str) -> None:
        """Apply the plugin's next message to the alert `alert_key`."""
        if not self._has_fixed_key:
            setattr(self._plugin, self._key_attribute, alert_key)
