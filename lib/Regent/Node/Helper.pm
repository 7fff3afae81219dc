package Regent::Node::Helper;

use v5.26;
use warnings;
use experimental 'signatures';

# The program that the manager runs on each database host: it answers requests, one at a time, until its
# input ends. A message is a line of JSON, followed by `size` raw bytes.

use IO::Handle;
use Regent::Node::Address;
use Regent::Node::Binlog::History;
use Regent::Node::Binlog::SourceLog;
use Regent::Node::Client;
use Regent::Node::Datadir;
use Regent::Node::Feed;
use Regent::Node::Feed::Port;
use Regent::Node::Guard;
use Regent::Node::Json qw(from_json to_json);
use Regent::Node::Login;
use Regent::Node::Logs;
use Regent::Node::Prefetch::Background;
use Regent::Node::Probe;
use Regent::Node::Process;
use Regent::Node::Programs;
use Regent::Node::System qw(private_directory replace_file slurp);
use Regent::Util::Error  qw(error_kind error_text fail);

sub serve ($class) {
    my $verbs = bless({}, $class)->_verbs;
    local $SIG{PIPE} = 'IGNORE';
    binmode $_ for *STDIN, *STDOUT;
    STDOUT->autoflush(1);
    while (defined(my $line = readline *STDIN)) {
        my $request = from_json($line);
        my %args    = $request->{args}->%*;
        last if $request->{size} && read(STDIN, $args{payload}, $request->{size}) != $request->{size};

        my $result  = eval { $verbs->{ $request->{verb} }->(%args) };
        my $payload = $result && delete $result->{payload};
        my $reply   = $result ? { result => $result } : { kind => error_kind($@), message => error_text($@) };
        print to_json({ %$reply, size => length $payload }), "\n", $payload // '' or last;
    }
    return;
}

sub _verbs ($self) {
    my ($logs, $feed) = (Regent::Node::Logs->new, Regent::Node::Feed->new);
    my $numbered = sub ($action) {
        sub (%args) { $self->_claim(%args); $action->(%args) }
    };
    return {
        _methods(
            $logs,
            qw(hold_relay_logs survey_relay_logs relay_end try_binlog try_relay_logs extract extract_more release)
        ),
        _methods($feed, qw(feed_listen feed_accept feed_write feed_restart feed_finish feed_close)),
        _methods(Regent::Node::Programs->new, qw(program_start program_read program_write program_wait programs_end)),
        _methods(Regent::Node::Prefetch::Background->new, qw(prefetch_start prefetch_stop)),
        try_feed         => \&Regent::Node::Feed::Port::rehearse,
        try_login        => \&Regent::Node::Login::rehearse,
        was_shut_down    => sub (%args) { +{ is_so => Regent::Node::Binlog::SourceLog->new(%args)->has_stop_event } },
        missing_programs => \&Regent::Node::Programs::missing,
        binlog_births    => \&Regent::Node::Binlog::History::births,
        place_of         => \&Regent::Node::Binlog::History::place_of,
        place_of_copy    => \&Regent::Node::Datadir::place_of_copy,
        stage_datadir    => \&Regent::Node::Datadir::stage,
        swap_datadir     => $numbered->(\&Regent::Node::Datadir::swap),
        _methods($self, qw(hello claim stored_password note_needed)),
        probe            => sub (%args) { Regent::Node::Probe->ask(%args) },
        identify         => \&Regent::Node::Process::identify,
        inspect          => \&Regent::Node::Process::inspect,
        boots_read_only  => \&Regent::Node::Process::boots_read_only,
        terminate        => $numbered->(\&Regent::Node::Process::terminate),
        vip_inspect      => \&Regent::Node::Address::inspect,
        vip_add          => $numbered->(\&Regent::Node::Address::add),
        vip_remove       => $numbered->(\&Regent::Node::Address::remove),
        find_client      => sub (%args) { +{ program => Regent::Node::Client::find_program($args{directories}->@*) } },
        guard_start      => sub (%args) { Regent::Node::Guard->start($self->_path('guard'), %args) },
        guard_renew      => sub (%args) { Regent::Node::Guard->renew($self->_path('guard'), %args) },
        guard_stop       => sub (%args) { Regent::Node::Guard->stop($self->_path('guard'), %args) },
        guard_has_closed => sub (%args) { Regent::Node::Guard->has_closed($self->_path('guard')) },
    };
}

sub _methods ($object, @names) {
    return map {
        my $name = $_;
        $name => sub (%args) { $object->$name(%args) }
    } @names;
}

sub hello ($self, %args) {
    @$self{qw(workdir name)} = ($args{workdir}, $args{name} =~ s/[^\w.-]/_/gr);
    return { number => $self->_highest_number };
}

# Tells the highest number, also to a manager that has been overtaken.
sub claim ($self, %args) {
    $self->_claim(%args) if $args{number} >= $self->_highest_number;
    return { number => $self->_highest_number };
}

# For Regent::Node::Purge.
sub note_needed ($self, %args) {
    replace_file($self->_path('needed'), join ' ', @args{qw(server_id source_id)}, $args{position}->@{qw(pos file)});
    return {};
}

# MariaDB keeps a replica's password only in this file, on the sixth line.
sub stored_password ($self, %args) {
    my @lines = split /\n/, slurp($args{path}) // fail(unreadable => "cannot read $args{path}: $!");
    return { user => $lines[4], password => $lines[5] };
}

# A manager that was paused, and overtaken, still carries its old promotion number.
sub _claim ($self, %args) {
    my $highest = $self->_highest_number;
    fail(lock => "promotion $args{number} was overtaken by promotion $highest", number => $highest)
        if $args{number} < $highest;

    # A full disk must not stop the fencing of the server that it stalled.
    return $args{number} > $highest && eval { replace_file($self->_path('promotion'), $args{number}); 1 };
}

sub _highest_number ($self) {
    return 0 if !-e "$self->{workdir}/regent-$>";
    return (slurp($self->_path('promotion')) // '') =~ /\A(\d+)/ ? 0 + $1 : 0;
}

sub _path ($self, $kind) { return private_directory($self->{workdir}) . "/$self->{name}.$kind" }

1;
