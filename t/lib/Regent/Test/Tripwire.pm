package Regent::Test::Tripwire;

use v5.26;
use warnings;
use experimental 'signatures';

# A relay on loopback in front of a server, which signals a process when a certain statement comes by, once.

use IO::Select;
use IO::Socket::IP;
use Path::Tiny 'path';
use POSIX '_exit';
use Regent::Test::Util qw(end_process free_port wait_until);

use Class::Tiny qw(database statement signal), { port => sub { free_port() } };

sub BUILD ($self, $) {
    my %address  = (LocalHost => '127.0.0.1', LocalPort => $self->port);
    my $listener = IO::Socket::IP->new(%address, Listen => 128, ReuseAddr => 1) or die "listen: $@";
    $self->{owner} = $$;
    $self->{pid}   = fork // die "fork: $!";
    return if $self->{pid};
    local @SIG{qw(INT TERM PIPE)} = qw(DEFAULT DEFAULT IGNORE);
    eval { $self->_relay($listener); 1 } or print {*STDERR} $@;
    return _exit(0);
}

# What Regent calls the server, and the section of its config that leads it through the relay.
sub id      ($self) { return '127.0.0.1:' . $self->port }
sub section ($self) { return ($self->database->name => { port => $self->port, repl_port => $self->database->port }) }

# The statement goes on to the server after the signal. If the victim is the server, the relay ends with it.
sub arm ($self, $victim) { return $self->_file->spew($victim->pid) }

sub has_fired ($self) { return !$self->_file->exists }

sub _file ($self) { return $self->database->directory->child('tripwire') }

sub _fire ($self) {
    my $pid = $self->_file->slurp;
    kill $self->signal => $pid;
    wait_until 'the signal has arrived', sub { !-e "/proc/$pid" || path("/proc/$pid/stat")->slurp =~ /\) [TZ] / };
    $self->_file->remove;
    return $pid == $self->database->pid && _exit(0);
}

sub _relay ($self, $listener) {
    my ($select, %peer, %is_client) = (IO::Select->new($listener));
    while (getppid == $self->{owner}) {
        for my $socket ($select->can_read(1)) {
            if ($socket == $listener) {
                my $client = $listener->accept                                                               // next;
                my $server = IO::Socket::IP->new(PeerHost => '127.0.0.1', PeerPort => $self->database->port) // next;
                @peer{ $client, $server } = ($server, $client);
                @is_client{ $client, $server } = (1, 0);
                $select->add($client, $server);
                next;
            }
            my $peer = $peer{$socket} // next;
            if (sysread $socket, my $bytes, 65_536) {
                $self->_fire if $is_client{$socket} && $bytes =~ $self->statement && !$self->has_fired;
                print {$peer} $bytes;
                next;
            }
            $select->remove($socket, $peer);
            close $_ for delete @peer{ $socket, $peer };
        }
    }
    return;
}

sub DEMOLISH ($self, @) {
    local $? = $?;
    return $$ == ($self->{owner} // 0) && end_process($self->{pid});
}

1;
