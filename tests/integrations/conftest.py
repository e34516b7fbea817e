import os

# Before the frameworks are imported: none of them may reach the network. The Hub itself stays
# online for the test with a pretrained model, since this holds for the whole process.
os.environ.update(
    HF_DATASETS_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    NO_ALBUMENTATIONS_UPDATE="1",
    LITDATA_DISABLE_VERSION_CHECK="1",
    YOLO_OFFLINE="true",
    YOLO_AUTOINSTALL="false",
    ACCELERATE_USE_CPU="1",
)
