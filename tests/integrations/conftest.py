import os

# Before the frameworks are imported: none of them may reach the network.
os.environ.update(
    HF_HUB_OFFLINE="1",
    HF_DATASETS_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    NO_ALBUMENTATIONS_UPDATE="1",
    ACCELERATE_USE_CPU="1",
)
