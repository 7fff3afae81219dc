package Regent::Node::Process;

use v5.26;
use warnings;
use experimental 'signatures';

# Sees, and ends, the database server's process. A process is known by its pid, its start time and the
# host's boot id, since a pid alone is reused.

use List::Util 'any';
use Time::HiRes qw(CLOCK_MONOTONIC clock_gettime sleep);
use Regent::Node::Probe;
use Regent::Node::System qw(output_of slurp);
use Regent::Util::Error 'fail';

use constant PROBE_SECONDS => 0.1;

# The codes of identify's errors.
use constant { NO_SERVER => 1, ANOTHER_SERVER => 2 };

my $SERVER_NAME = qr/\A(?:mysqld|mariadbd)/;

sub boot_id () { return (slurp('/proc/sys/kernel/random/boot_id') // '') =~ s/\s+//r }

# In a container the pid file names a process of another namespace, so the process must also be a server. Another
# host may have a server with the same paths, so it is `proved` only if it serves the manager's own connection, which
# comes from `client_port`.
sub identify (%args) {
    my ($pid) = (slurp($args{pid_file})
            // fail(unreadable => "cannot read $args{pid_file}: $!", code => $!{ENOENT} ? NO_SERVER : 0)) =~ /(\d+)/;
    my $stat = _stat($pid // 0);
    fail(unreadable => "$args{pid_file} names no database server that is visible on this host", code => NO_SERVER)
        if !$stat || $stat->{name} !~ $SERVER_NAME || ($args{datadir} && _runs_in($pid, $args{datadir}) eq 'no');
    fail(
        unreadable => "the server that $args{pid_file} names on this host is another one; check ssh_host",
        code       => ANOTHER_SERVER
    ) if $args{client_port} && !_serves($pid, $args{client_port});
    return {
        pid      => 0 + $pid,
        started  => $stat->{started},
        boot_id  => boot_id(),
        can_kill => kill(0, $pid)      ? 1 : 0,
        proved   => $args{client_port} ? 1 : 0
    };
}

# Anyone may read the connections of a process's network namespace; which of them are its own, only its owner.
sub _serves ($pid, $client_port) {
    my $port    = sprintf '%04X', $client_port;
    my @lines   = map { split /\n/, slurp("/proc/$pid/net/$_") // '' } qw(tcp tcp6);
    my @sockets = map { (split ' ')[9] } grep { /\A\s*\d+: \S+ \w+:$port 01 / } @lines;
    opendir my $descriptors, "/proc/$pid/fd" or return scalar @sockets;
    my %is_open = map { (readlink "/proc/$pid/fd/$_" // '') => 1 } readdir $descriptors;
    return any { $is_open{"socket:[$_]"} } @sockets;
}

sub is_running ($process) {
    my $stat = _stat($process->{pid});
    return $stat && $stat->{started} eq $process->{started} && $process->{boot_id} eq boot_id() && !$stat->{ended};
}

# Says gone, present or unknown, and waits up to `seconds` for gone.
sub inspect (%args) {
    my $process  = $args{process};
    my $deadline = clock_gettime(CLOCK_MONOTONIC) + ($args{seconds} // 0);
    sleep 0.001 while $process && is_running($process) && clock_gettime(CLOCK_MONOTONIC) < $deadline;
    my $state = !$process ? _state_by_directory($args{binlog_directory}) : _current(%args) ? 'present' : 'gone';
    $state = 'unknown' if $state eq 'gone' && !_is_port_closed(%args);
    return { state => $state, boot_id => boot_id(), last_pid => _pid_in($args{pid_file}) };
}

# A server that crashes leaves its pid file behind.
sub _pid_in ($file) {
    my ($pid) = (slurp($file // '') // '') =~ /(\d+)/;
    return $pid;
}

# Finding no process may only mean looking in the wrong place. A server that lives, even a frozen one, holds its port.
# The manager's word (`is_refused`) serves where this host cannot reach its own `address`.
sub _is_port_closed (%args) {
    my $address = $args{address} // return 1;
    my $answer  = Regent::Node::Probe->ask(%$address, seconds => PROBE_SECONDS)->{answer};
    return $answer eq 'refused' || $args{is_refused} && $answer ne 'alive';
}

sub terminate (%args) {
    my $process = _current(%args) // return inspect(%args);
    fail(refused => 'this host has rebooted, or is another one, so its server is not known to be the same')
        if $process->{boot_id} ne $args{process}{boot_id};
    kill KILL => $process->{pid} or fail(refused => "cannot kill process $process->{pid}: $!");
    return inspect(%args, process => $process, address => undef);
}

# A supervisor may have started another server since the known one was seen.
sub _current (%args) {
    return $args{process} if is_running($args{process});
    my $successor = eval { identify(%args) };
    return $successor && is_running($successor) ? $successor : undef;
}

# Whether the server's option files and command line make it start read-only.
sub boots_read_only (%args) {
    my $pid = $args{process}{pid};
    my (undef, @arguments) = split /\0/, slurp("/proc/$pid/cmdline") // '';
    my $program  = readlink "/proc/$pid/exe" // fail(unreadable => "cannot see the server's program: $!");
    my $defaults = output_of($program, (grep { /\A--(?:no-)?defaults/ } @arguments), '--print-defaults');
    my %value = map { /\A--(?:loose[-_])?((?:super[-_])?read[-_]only)(?:=(.*))?\z/ ? ($1 =~ tr/-/_/r => $2 // 1) : () }
        split(' ', $defaults), @arguments;
    return { read_only => (any { !/\A(?:0|off|false)\z/i } values %value) ? 1 : 0 };
}

# For a server that was never seen alive: it is gone if no server on this host has a file open among its logs.
sub _state_by_directory ($directory) {
    return 'unknown' if !$directory || !-e '/proc/1/stat';    # the latter: other users' processes are hidden
    my $state = 'gone';
    for my $pid (map { m{(\d+)\z} } glob '/proc/[0-9]*') {
        my $stat = _stat($pid);
        next if !$stat || $stat->{ended} || $stat->{name} !~ $SERVER_NAME;
        opendir my $descriptors, "/proc/$pid/fd" or do { $state = 'unknown'; next };
        my %open_in = map { _inode(s{/[^/]*\z}{}r) => 1 } map { "/proc/$pid/root$_" }
            grep { m{\A/} } map { readlink "/proc/$pid/fd/$_" // () } readdir $descriptors;
        return 'present' if $open_in{ _inode($directory) };
    }
    return $state;
}

sub _runs_in ($pid, $datadir) {
    my $directory = _inode("/proc/$pid/cwd") or return 'unknown';
    return $directory eq _inode($datadir) ? 'yes' : 'no';
}

sub _inode ($path) {
    return join ':', grep { defined } (stat $path)[0, 1];
}

# The first thread is a zombie while the others may still be writing, so they are counted too.
sub _stat ($pid) {
    my ($name, $rest) = (slurp("/proc/$pid/stat") // return) =~ /\((.*)\) (.*)/s or return;
    my @fields = split ' ', $rest;
    return { name => $name, started => $fields[19], ended => $fields[0] =~ /[ZX]/ && $fields[17] <= 1 };
}

1;
