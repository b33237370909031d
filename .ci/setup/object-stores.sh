# Installs and starts SeaweedFS (S3) and Azurite (Azure) on loopback, for the tests marked server.

export JAXCKPT_WEED="$CACHE/seaweedfs/bin/weed"
export JAXCKPT_AZURITE="$CACHE/azurite/node_modules/.bin/azurite-blob"
export JAXCKPT_S3FS="$CACHE/s3fs"

# Each stamp is written last, so an interrupted install is made again.
if [ ! -e "$CACHE/seaweedfs/.installed" ]; then
    rm -rf "$CACHE/seaweedfs"
    micromamba create --quiet --yes --prefix "$CACHE/seaweedfs" --channel conda-forge 'seaweedfs>=4.18,<5'
    touch "$CACHE/seaweedfs/.installed"
fi
if [ ! -e "$CACHE/azurite/.installed" ]; then
    rm -rf "$CACHE/azurite"
    npm install --prefix "$CACHE/azurite" --silent --no-audit --no-fund --ignore-scripts azurite@3.35.0
    touch "$CACHE/azurite/.installed"
fi
# Orbax's manager needs s3fs, which pins another botocore than boto3 does. So it lies apart.
if [ ! -e "$JAXCKPT_S3FS/.installed" ]; then
    rm -rf "$JAXCKPT_S3FS"
    python -m pip install --quiet --disable-pip-version-check --no-warn-conflicts \
        --target "$JAXCKPT_S3FS" s3fs
    touch "$JAXCKPT_S3FS/.installed"
fi

servers_folder="$(mktemp -d)"
: >"$servers_folder/variables"
python -m tests.stores.servers "$servers_folder" >>"$servers_folder/variables" &
servers_pid=$!
on_exit "kill $servers_pid 2>/dev/null && wait $servers_pid || true; rm -rf '$servers_folder'"
until grep -q '^# ready' "$servers_folder/variables"; do
    kill -0 "$servers_pid" || exit 1
    sleep 0.5
done
# A setting for a real account must not outrank the loopback ones.
unset "${!AWS_ENDPOINT@}" AWS_SESSION_TOKEN "${!AZURE_@}"
source "$servers_folder/variables"
