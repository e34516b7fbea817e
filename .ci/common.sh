# What the scripts that need tools of their own share. Source it from the root of the checkout.
tools=${CI_TOOLS:-$HOME/.cache/threadloader-ci} # kept between runs
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
PATH=$PWD/.venv/bin:$PATH
unset PYTHONPATH # or the checkout would stand in for an installed package

apt_install() {
    dpkg --status "$@" &>/dev/null || apt-get install -qqy --no-install-recommends "$@"
}

conda_create() {
    micromamba create --quiet --yes --channel conda-forge --prefix "$@"
}

# A build in the checkout could pick up what an earlier one left there.
copy_source() {
    mkdir "$1"
    tar -c --exclude='*.so' threadloader setup.* pyproject.toml README.md LICENSE | tar -x -C "$1"
}

# Prints the path of an interpreter such as 3.12 or 3.14t.
python_for() {
    local package=python
    [[ $1 == *t ]] && package=python-freethreading
    [[ -d $tools/python$1 ]] || conda_create "$tools/python$1" "$package=${1%t}" pip >&2
    echo "$tools/python$1/bin/python"
}
