package MHA::ManagerUtil;

use v5.26;
use warnings;
use experimental 'signatures';

# The function of this name that MHA hooks call. The command is shell text by definition; the file name is not.

use MHA::NodeUtil;

sub exec_system ($command, $log = undef, @) {
    return MHA::NodeUtil::system_rc(system '/bin/sh',
        '-c', $log ? (qq{{ $command\n} >> "\$1" 2>&1}, 'sh', $log) : $command);
}

1;
