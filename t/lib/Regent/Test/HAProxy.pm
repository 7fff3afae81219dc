package Regent::Test::HAProxy;

use v5.26;
use warnings;
use experimental 'signatures';

# The real HAProxy in front of a sandbox, with one of the samples. HAPROXY may name another release of it.

use DBI;
use IO::Socket::IP;
use Regent::Test::Util qw(checkout end_process free_port program spawn wait_until);

# `agent_port` is the monitor's, for the sample with agent checks.
use Class::Tiny qw(box agent_port), { sample => 'haproxy-socket.cfg' };

use constant { MAINTENANCE => 1, DRAIN => 8 };

sub start ($class, $box, %options) {
    my $self = $class->new(box => $box, %options);
    @$self{qw(owner admin_port port read_port)} = ($$, map { free_port() } 1 .. 3);
    return $self->restart;
}

sub admin_address ($self)        { return "127.0.0.1:$self->{admin_port}" }
sub address       ($self)        { return "127.0.0.1:$self->{port}" }
sub read_address  ($self)        { return "127.0.0.1:$self->{read_port}" }
sub file          ($self, $name) { return $self->box->directory->child("haproxy-$self->{port}.$name") }

sub stop   ($self) { return end_process(delete $self->{pid}) }
sub freeze ($self) { return kill STOP => $self->{pid} }
sub thaw   ($self) { return kill CONT => $self->{pid} }

sub restart ($self) {
    $self->stop;
    my @databases = $self->box->databases;
    my $text      = checkout->child('samples', $self->sample)->slurp;
    $text =~ s/^ *server \S+ 192\.0\.2\.13:.*\n//gm if @databases < 3;
    $text =~ s/192\.0\.2\.1(\d):3306/$databases[$1 - 1]/g;
    $text =~ s/[\d.]+:9999/$self->admin_address/ge;
    $text =~ s/192\.0\.2\.5 agent-port 8080/127.0.0.1 agent-port $self->{agent_port}/;
    $text =~ s/bind :3306/'bind ' . $self->address/e;
    $text =~ s/bind :3307/'bind ' . $self->read_address/e;
    $text =~ s{/var/lib/haproxy/state}{$self->file('state')}ge;
    $self->file('cfg')->spew($text);
    $self->{pid} =
        spawn([$ENV{HAPROXY} // program('haproxy'), '-db', '-f', $self->file('cfg')], log => $self->file('log') . '');
    wait_until 'HAProxy listens', sub { IO::Socket::IP->new($self->read_address) };
    return $self;
}

sub admin ($self, $command) {
    my $socket = IO::Socket::IP->new($self->admin_address) // die "HAProxy does not answer: $@\n";
    print {$socket} "$command\n";
    return join '', readline $socket;
}

# The ports of the servers that get new connections in a backend, in order.
sub ports_of ($self, $backend) {
    my @states = map { [split] } grep { /\A\d+ app/ } split /\n/, $self->admin("show servers state $backend");
    return join ' ', sort { $a <=> $b } map { $_->[18] } grep { !($_->[6] & (MAINTENANCE | DRAIN)) } @states;
}

sub client ($self, $address = $self->address) {
    my ($host, $port) = split /:/, $address;
    return DBI->connect("dbi:mysql:host=$host;port=$port;mysql_connect_timeout=10",
        'app', 'app', { RaiseError => 1, PrintError => 0, AutoInactiveDestroy => 1 });
}

sub DEMOLISH ($self, @) {
    local $? = $?;
    return $$ == ($self->{owner} // 0) && $self->stop;
}

1;
