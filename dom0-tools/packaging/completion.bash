# SPDX-License-Identifier: MIT
# shellcheck shell=bash
# Completion for xenveil.

# Guests' names are text, so they stay away from compgen, which would expand them.
_xenveil_guests() {
    local name
    while IFS= read -r name; do
        printf -v name %q "$name"
        [[ $name != "$1"* ]] || COMPREPLY+=("$name")
    done < <(xl list 2>/dev/null | sed -E '1,2d; s/( +[^ ]+){5}$//')
}

_xenveil() {
    local -A table=(
        # @TABLE@
    )
    local command=${COMP_WORDS[1]} word=${COMP_WORDS[COMP_CWORD]} kind='' operands=0 earlier
    COMPREPLY=()

    for earlier in "${COMP_WORDS[@]:2:COMP_CWORD > 2 ? COMP_CWORD - 2 : 0}"; do
        # bash makes three words of --option=value.
        if [[ $kind ]]; then
            [[ $earlier == = ]] || kind=
        elif [[ $earlier == -?* ]]; then
            kind=${table["$command $earlier"]-}
        else
            operands=$((operands + 1))
        fi
    done
    [[ $word != = ]] || word=

    if ((COMP_CWORD == 1)); then
        kind="words ${table[commands]} --help --version"
    elif [[ ! $kind && $word == -* ]]; then
        kind="words ${table["$command options"]-}"
    elif [[ ! $kind ]]; then
        kind=${table["$command $operands"]-${table["$command more"]-}}
    fi

    case $kind in
        words*) mapfile -t COMPREPLY < <(compgen -W "${kind#words}" -- "$word") ;;
        layers) mapfile -t COMPREPLY < <(compgen -P "${word%"${word##*,}"}" -W "${table[layers]}" -- "${word##*,}") ;;
        guest) _xenveil_guests "$word" ;;
        file) compopt -o default ;;
        folder) compopt -o dirnames ;;
    esac
}

complete -F _xenveil xenveil
