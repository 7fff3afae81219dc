package Regent::State::Memory;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

use Regent::Util::Async qw(now wall_time);
use Regent::Util::Json 'to_json';

use Class::Tiny qw(store), { data => sub { _blank() } };

# Positions change all the time; they alone are worth a synced write only this often.
use constant POSITION_SECONDS => 30;

# Lists of servers.
use constant MARKS => qw(deposed behind persisted witnessing stranded doubted unsettled rewinds drained);

sub _blank () {
    return {
        number  => 0,
        samples => [],
        map { $_ => {} } qw(servers processes alerts limits), MARKS
    };
}

sub server ($self, $id) { return $self->data->{servers}{$id} }

# What the helper needs to recognise a server's process.
sub process_of ($self, $id) {
    my $known = $self->server($id) // {};
    return (process => $self->data->{processes}{$id}, $known->%{qw(pid_file datadir)});
}

sub is_paused ($self) { return _if_in_force($self->data->{paused}) }

# To promote a drained server by hand ends its drain.
sub drain_of ($self, $id) {
    return _if_in_force($id eq ($self->data->{primary} // '') ? undef : $self->data->{drained}{$id});
}

sub _if_in_force ($hold) { return $hold && (!$hold->{until} || $hold->{until} > wall_time) ? $hold : undef }

sub forget_server ($self, $id) {
    $self->mark($_ => $id, undef) for qw(servers processes), MARKS;
    return;
}

async sub load ($self) {
    my $stored = await $self->store->get('state');
    return $self->data({ _blank()->%*, ($stored // {})->%* });
}

sub save ($self) {
    @$self{qw(saved_at changed)} = (now, 0);
    return $self->store->put(state => $self->data);
}

sub save_if_due ($self) {
    return $self->{changed} || now > ($self->{saved_at} // 0) + POSITION_SECONDS ? $self->save : Future->done;
}

sub set ($self, %values) {
    my $data = $self->data;
    $self->{changed} ||= to_json({ $data->%{ keys %values } }) ne to_json(\%values);
    @$data{ keys %values } = values %values;
    return;
}

sub set_server ($self, $id, $row, $is_news = 1) {
    $self->{changed} ||= $is_news;
    return $self->data->{servers}{$id} = $row;
}

sub set_process ($self, $id, $process) {
    return $self->mark(processes => $id, $process);
}

sub mark ($self, $list, $id, $entry) {
    my %entries = ($self->data->{$list}->%*, $id => $entry);
    delete $entries{$id} if !$entry;
    return $self->set($list => \%entries);
}

1;

__END__

=head1 NAME

Regent::State::Memory - what Regent knows about a cluster beyond what the servers can tell now

=head1 DESCRIPTION

The C<state> document. It holds no secret.

    primary, was_open     the primary's id, and whether it took writes
    servers, processes    each server's row and process as last seen
    last_contact, samples the primary's recent positions, for max_loss
    assured, assured_from where the present semi-sync arrangement began: a mark, and its position
    promised              what the primary had written when an acker last lost its relay log
    alarm                 the evidence about a primary that is in doubt; see Regent::State::Watch
    stranded              replicas that follow an earlier history of the primary's binlog
    doubted               replicas whose tables may have holes after a crash, and why
    rewinds               servers that are being rewound, or whose rows are not yet checked; see Part::Rewind
    may_be_open           the winner of a promotion that was given up
    contested             a replica was made writable while the primary was down
    took_over             this manager took over from another, whose journal it does not have
    unsettled             replicas that the other one may have stopped, with their channels
    unpublished           the routes have yet to be told of the primary: { from }
    number                the last promotion number
    deposed, behind       former primaries, and replicas not yet attached: id => { operation }
    closed                an operation left the primary read-only; it is to be reopened
    owed                  semi-sync settings to put back once enough ackers are attached
    guard                 the lease of the armed guard
    witnessing            replicas whose receiver is being restarted to test the primary
    persisted             servers on which Regent persisted read-only
    strict                a primary has had strict semi-sync, and nobody has said that it may do without
    alerts                those that have been sent and not cleared; see Regent::State::Alerts
    loss                  the last failover that lost writes, until `regent resume`: { operation, at, reason, size }
    silences              by day, the longest of the primary's server and of its host that ended well
    limits                each HAProxy's own limit, to give back after a hold
    paused, drained       { by, reason, since, until }; the latter by server
    roll                  one that is unfinished; see Regent::Operation::Roll
    last_failover, schedule

=cut
