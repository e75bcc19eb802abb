"""A name that TRL imports for its server mode."""

from sdjax._vllm.server_mode import refuse

get_ip = refuse
