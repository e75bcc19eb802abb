"""Names that TRL imports for its server mode."""

from sdjax._vllm.server_mode import refuse

NCCLTrainerSendWeightsArgs = refuse


class NCCLWeightTransferEngine:
    trainer_init = staticmethod(refuse)
    trainer_send_weights = staticmethod(refuse)
