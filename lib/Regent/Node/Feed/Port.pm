package Regent::Node::Feed::Port;

use v5.26;
use warnings;
use experimental 'signatures';

# The port on which a feed listens, and a trial of whether the server on this host could reach it.
#
# The server itself is not asked to connect: a second channel's receiver would turn semi-sync off for the first. A
# connection from the server's network namespace, made as its user, stands in.

use IO::Socket::IP;
use List::Util 'any';
use Regent::Node::Process;
use Regent::Node::System 'output_of';
use Regent::Util::Error qw(error_code error_text fail);

# SELinux's stock policy lets mysqld connect to these. 0 is any port.
use constant PORTS => 63_132 .. 63_164, 0;

my $CONNECT = 'exit !IO::Socket::IP->new(PeerHost => shift, PeerPort => shift, Timeout => 0.5)';

sub listen_on ($address) {
    for my $port (PORTS) {
        my $listener = IO::Socket::IP->new(LocalHost => $address, LocalPort => $port, Listen => 8, ReuseAddr => 1);
        return $listener if $listener;
    }
    return fail(unreachable => "cannot listen on $address: $@");
}

# %args: the `addresses` to try, the server's `ip`, and those of Regent::Node::Process::identify.
sub rehearse (%args) {
    my $process = eval { Regent::Node::Process::identify(%args) };
    my $error   = $@;
    return { problem => 'the helper runs on another host: ' . error_text($error) }
        if !$process && _is_elsewhere($error, $args{ip});

    my $is_open = any { _is_reached($process && $process->{pid}, $_) } $args{addresses}->@*;
    return { problem => $is_open ? '' : 'it cannot connect to the helper on ' . join ' or ', $args{addresses}->@* };
}

# A server in a container cannot be seen either, but it has this host's address.
sub _is_elsewhere ($error, $ip) {
    return 1 if error_code($error) == Regent::Node::Process::ANOTHER_SERVER;
    return error_code($error) == Regent::Node::Process::NO_SERVER && !eval { listen_on($ip) };
}

sub _is_reached ($pid, $address) {
    my $listener = eval { listen_on($address) } or return 0;
    my $network  = $pid && readlink "/proc/$pid/ns/net";
    if ($network && $network ne readlink '/proc/self/ns/net') {
        return $address ne '127.0.0.1' if $>;    # only root can try
        my @perl = ($^X, '-MIO::Socket::IP', -e => $CONNECT, $address, $listener->sockport);
        return eval { output_of('nsenter', "--net=/proc/$pid/ns/net", @perl); 1 };
    }
    local $> = $pid && !$> ? (stat "/proc/$pid")[4] // 0 : $>;
    return !!IO::Socket::IP->new(PeerHost => $address, PeerPort => $listener->sockport, Timeout => 0.5);
}

1;
