package Regent::Test::Proxy;

use v5.26;
use warnings;
use experimental 'signatures';

# A TCP relay on loopback that can fall silent, like a broken link.

use IO::Select;
use IO::Socket::IP;
use POSIX '_exit';
use Regent::Test::Util qw(end_process free_port);

# With $budget, it falls silent by itself after passing so many bytes from the server.
sub start ($class, $target_port, $budget = undef) {
    my $self = bless { port => free_port(), owner => $$ }, $class;
    my $listener =
        IO::Socket::IP->new(LocalHost => '127.0.0.1', LocalPort => $self->{port}, Listen => 128, ReuseAddr => 1)
        or die "listen: $@";
    $self->{pid} = fork // die "fork: $!";
    if (!$self->{pid}) {
        local @SIG{qw(INT TERM PIPE)} = qw(DEFAULT DEFAULT IGNORE);
        _relay($listener, $target_port, $budget, $self->{owner});
        _exit(0);
    }
    return $self;
}

sub port ($self) { return $self->{port} }
sub cut  ($self) { return kill STOP => $self->{pid} }
sub heal ($self) { return kill CONT => $self->{pid} }
sub stop ($self) { return end_process(delete $self->{pid}) }

sub _relay ($listener, $target_port, $budget, $parent) {
    my ($select, %peer) = (IO::Select->new($listener));
    while (getppid == $parent) {
        for my $socket ($select->can_read(1)) {
            if ($socket == $listener) {
                my $client = $listener->accept                                                      // next;
                my $server = IO::Socket::IP->new(PeerHost => '127.0.0.1', PeerPort => $target_port) // next;
                @peer{ $client, $server } = ($server, $client);
                $select->add($client, $server);
                next;
            }
            my $peer = $peer{$socket} // next;
            if (sysread $socket, my $bytes, 16_384) {
                print {$peer} $bytes if !defined $budget || ($budget -= length $bytes) > 0;
                next;
            }
            $select->remove($socket, $peer);
            close $_ for delete @peer{ $socket, $peer };
        }
    }
    return;
}

sub DESTROY ($self) {
    local $? = $?;
    return $$ == $self->{owner} && $self->stop;
}

1;
