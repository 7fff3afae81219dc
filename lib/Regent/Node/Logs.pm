package Regent::Node::Logs;

use v5.26;
use warnings;
use experimental 'signatures';

# The helper's verbs for reading binlogs and relay logs.

use Regent::Node::Binlog::Extract;
use Regent::Node::Binlog::RelayFiles;
use Regent::Node::Binlog::RelayLog;
use Regent::Node::Binlog::SourceLog;
use Regent::Node::Binlog::Transactions;
use Regent::Position::File qw(position_text reaches);
use Regent::Util::Error 'fail';

sub new ($class) { return bless { extracts => {}, serial => 0 }, $class }

sub hold_relay_logs ($self, %channel) {
    $self->{relay} = Regent::Node::Binlog::RelayFiles->new(%channel);
    return { birth => scalar $self->{relay}->birth };
}

# What is on the disk, for a replica that has restarted and no longer knows. A crash may have torn the last file.
sub survey_relay_logs ($self, %channel) {
    my $relay = Regent::Node::Binlog::RelayFiles->new(%channel);
    my $whole = $channel{executed};
    my $read  = sub {
        my $events = Regent::Node::Binlog::RelayLog->new($relay->files, $relay->applier_start);
        my $reader = Regent::Node::Binlog::Transactions->new($events, $whole, allow_gaps => 1);
        while (my $transaction = $reader->next_transaction) { $whole = $transaction->{end} }
        return 1;
    };
    my $is_intact = !$channel{birth_only} && eval { $read->() };
    return { whole => $whole, intact => $is_intact ? 1 : 0, birth => scalar $relay->birth };
}

sub release ($self) {
    delete $self->{relay};
    $self->{extracts} = {};
    return {};
}

# Where the last whole transaction in the held relay logs ends, and whether part of another follows.
sub relay_end ($self) {
    my $relay  = $self->_relay;
    my $events = Regent::Node::Binlog::RelayLog->new($relay->files, $relay->applier_start);
    my $reader = Regent::Node::Binlog::Transactions->new($events, $relay->{executed}, allow_gaps => 1);
    my $whole  = $relay->{executed};
    while (my $transaction = $reader->next_transaction) { $whole = $transaction->{end} }
    fail(gap => 'the relay log ends before ' . position_text($relay->{received}))
        if !reaches($events->position, $relay->{received});
    return {
        whole    => $whole,
        format   => unpack('H*', $events->description // ''),
        fragment => $reader->has_fragment ? 1 : 0
    };
}

sub try_binlog ($self, %args) {
    return { directory => Regent::Node::Binlog::SourceLog->new(%args)->directory };
}

sub try_relay_logs ($self, %channel) {
    $_->first_event for Regent::Node::Binlog::RelayFiles->new(%channel)->files->[-1];
    return {};
}

# From the binlog if directories are given, from the held relay logs otherwise.
sub extract ($self, %args) {
    my $relay = $args{directories} ? undef : $self->_relay;
    my $events =
        $relay
        ? Regent::Node::Binlog::RelayLog->new($relay->files, $relay->locate($args{from}))
        : Regent::Node::Binlog::SourceLog->new(%args);
    my $reader = Regent::Node::Binlog::Transactions->new($events, $args{from});
    my $id     = ++$self->{serial};
    $self->{extracts}{$id} = Regent::Node::Binlog::Extract->new($reader, @args{qw(until only_from)});
    return $self->extract_more(id => $id);
}

sub extract_more ($self, %args) {
    my $extract = $self->{extracts}{ $args{id} } // fail(unreadable => 'this extract was closed');
    my ($bytes, $summary) = $extract->next_piece;
    delete $self->{extracts}{ $args{id} } if $summary;
    return { id => $args{id}, summary => $summary, payload => $bytes };
}

sub _relay ($self) { return $self->{relay} // fail(unreadable => 'the relay logs could not be opened') }

1;
