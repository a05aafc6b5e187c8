# SPDX-License-Identifier: MIT
# shellcheck shell=bash
# xenveil's own part of its completion. shell_help.py puts it after the part that shtab writes.

# A guest's name may hold anything, so it must not pass through compgen, which would expand it.
_xenveil_guests() {
    local name
    while IFS= read -r name; do
        printf -v name %q "$name"
        [[ $name != "$1"* ]] || printf '%s\n' "$name"
    done < <(xl list 2>/dev/null | sed -E '1,2d; s/( +[^ ]+){5}$//')
}

# Completes the last name in a list with commas.
_xenveil_layers() {
    compgen -P "${1%"${1##*,}"}" -W '@LAYERS@' -- "${1##*,}"
}

# bash splits --option=value into three words, and shtab would take the "=" for the value.
_xenveil() {
    local word words=()
    for word in "${COMP_WORDS[@]:0:COMP_CWORD}"; do
        [[ $word == = ]] || words+=("$word")
    done
    word=${COMP_WORDS[COMP_CWORD]}
    local COMP_WORDS=("${words[@]}" "${word#=}") COMP_CWORD=${#words[@]}
    _shtab_xenveil
}

complete -F _xenveil xenveil
