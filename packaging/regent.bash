# Completes Regent's commands and options, from their --help, and the servers of the config.
_regent_servers() {
    local file=${REGENT_CONF:-} index
    for ((index = 2; index < COMP_CWORD; index++)); do
        [[ ${COMP_WORDS[index]} == --conf ]] && file=${COMP_WORDS[index + 1]}
    done
    local files=("$file")
    [[ $file ]] || files=(/etc/regent/clusters/*.cnf)
    sed -n 's/^ *\[\(server[[:alnum:]_.-]\+\)\].*/\1/p; s/^ *hostname *= *\([[:alnum:]_.-]\+\).*/\1/p' "${files[@]}" 2>/dev/null | sort -u
}

_regent() {
    local current=${COMP_WORDS[COMP_CWORD]} previous=${COMP_WORDS[COMP_CWORD - 1]} words
    if ((COMP_CWORD == 1)); then
        words=$("$1" --help | sed -n '/^Commands:/,/^Options:/s/^ *\([a-z-]\+\)  .*/\1/p')
    elif [[ $current == -* ]]; then
        words=$("$1" "${COMP_WORDS[1]}" --help 2>/dev/null | grep -oE -- '--[a-z][a-z-]*' | sort -u)
    elif [[ $previous == --to || $previous != --* && ${COMP_WORDS[1]} =~ ^(drain|undrain|remove|rejoin|reopen)$ ]]; then
        words=$(_regent_servers)
    fi
    mapfile -t COMPREPLY < <(compgen -W "$words" -- "$current")
}
complete -o default -F _regent regent
