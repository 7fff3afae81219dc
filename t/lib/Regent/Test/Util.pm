package Regent::Test::Util;

use v5.26;
use warnings;
use experimental 'signatures';

# Processes, ports and waiting, for the sandbox.

use Carp 'confess';
use Exporter 'import';
use File::Basename 'dirname';
use File::Spec;
use IO::Socket::IP;
use List::Util 'first';
use Path::Tiny 'path';
use POSIX       qw(WNOHANG _exit);
use Time::HiRes qw(sleep time);

our @EXPORT_OK =
    qw(certificates checkout program spawn run_or_die has_ended end_process descendants free_port patience wait_until);

my $CHECKOUT = path(dirname(__FILE__), '../../../..')->realpath;

sub checkout () { return $CHECKOUT }

sub program ($name) {
    return first { -x } map { "$_/$name" } File::Spec->path, qw(/usr/sbin /sbin /usr/libexec);
}

# The kernel kills the child if the test dies first. %options: log, stdout, stdin, env.
sub spawn ($command, %options) {
    my $pid = fork // confess "fork: $!";
    return $pid if $pid;
    local %ENV = (%ENV, ($options{env} // {})->%*);
    local @SIG{qw(INT TERM PIPE)} = ('DEFAULT') x 3;
    setpgrp;
    open STDIN,  '<',  $options{stdin}  // '/dev/null' or _exit(126);
    open STDERR, '>>', $options{log}    // '/dev/null' or _exit(126);
    open STDOUT, '>>', $options{stdout} // $options{log} // '/dev/null' or _exit(126);
    exec qw(setpriv --pdeathsig KILL), @$command or _exit(127);
}

sub run_or_die (@command) {
    my $log = Path::Tiny->tempfile;
    waitpid spawn(\@command, log => "$log"), 0;
    confess "'@command' failed: " . $log->slurp if $?;
    return $log->slurp;
}

# A directory with ca.pem, and server.pem and server.key for loopback, which also serve a client.
sub certificates () {
    my $directory = Path::Tiny->tempdir;
    my @request   = (qw(openssl req -x509 -nodes -days 2 -newkey rsa:2048 -subj));
    run_or_die(@request, '/CN=Test authority', -keyout => "$directory/ca.key", -out => "$directory/ca.pem");
    run_or_die(
        @request, '/O=Test',
        -keyout => "$directory/server.key",
        -out    => "$directory/server.pem",
        '-CA', "$directory/ca.pem", '-CAkey', "$directory/ca.key",
        -addext => 'subjectAltName=IP:127.0.0.1',
        -addext => 'basicConstraints=CA:FALSE'
    );
    return $directory;
}

sub has_ended ($pid) { return waitpid($pid, WNOHANG) != 0 }

sub descendants ($pid) {
    my @children = map {
        split ' ',
            eval { path($_)->slurp }
            // ''
    } glob "/proc/$pid/task/*/children";
    return map { ($_, descendants($_)) } @children;
}

sub end_process ($pid) {
    return if !$pid || has_ended($pid);
    kill KILL => $pid, descendants($pid);
    return waitpid $pid, 0;
}

# Below the range of outgoing connections, so that none takes the port while its server is down; and claimed
# by an abstract socket, so that tests running side by side never share one.
sub free_port () {
    require IO::Socket::UNIX;
    state @claims;
    for (1 .. 1000) {
        my $port  = 10_000 + ($$ * 97 + @claims * 13 + $_ * 7919) % 22_000;
        my $claim = IO::Socket::UNIX->new(Local => "\0regent-test-port-$port") or next;
        IO::Socket::IP->new(LocalHost => '127.0.0.1', LocalPort => $port, Listen => 1) or next;
        push @claims, $claim;
        return $port;
    }
    confess 'no free port';
}

sub patience () { return $ENV{REGENT_PATIENCE} // 60 }

# An exception counts as "not yet".
sub wait_until ($what, $condition, $seconds = patience) {
    my ($deadline, $value) = (time + $seconds);
    until ($value = eval { $condition->() }) {
        confess "gave up waiting until $what" . ($@ && ": $@") if time > $deadline;
        sleep 0.02;
    }
    return $value;
}

1;
