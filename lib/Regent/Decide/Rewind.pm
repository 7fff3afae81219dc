package Regent::Decide::Rewind;

use v5.26;
use warnings;
use experimental 'signatures';

# Whether the transactions that only one server has can be taken back, and whether that needs an operator's word.
# Transactions are as Regent::Observe::Tail gives them.

use Exporter 'import';
use List::Util qw(any first max);
use Regent::Decide::Containment 'has_gtids';
use Regent::Decide::SemiSync 'never_falls_back';
use Regent::Position 'gtids';
use Regent::Position::File 'position_text';

our @EXPORT_OK = qw(
    doubt_about_clients why_not_the_tail why_not_invert gtids_without progress_of_rewind has_lost_gtids
    name_of table_key tally_of is_taken_back_by
);

# The binlog's clock counts whole seconds, and a round takes time.
use constant SLACK_SECONDS => 2;

my %CASCADES = (delete => 1 | 2, update => 4 | 8);
my %OPPOSITE = (insert => 'delete', update => 'update', delete => 'insert');

sub name_of   ($transaction) { return $transaction->{gtid} // position_text($transaction->{start}) }
sub table_key ($table)       { return "$table->{schema}.$table->{name}" }

# How many rows there are of each table and kind: { table => { kind => count } }.
sub tally_of (@transactions) {
    my %tally;
    $tally{ table_key($_->{table}) }{ $_->{kind} } += $_->{count} for map { $_->{changes}->@* } @transactions;
    return \%tally;
}

# Whether the last transaction looks like a rewind of those before it.
sub is_taken_back_by ($last, @earlier) {
    my $text = sub ($tally, %kind) {
        join "\n", sort map {
            my $table = $_;
            map { "$table " . ($kind{$_} // $_) . " $tally->{$table}{$_}" } keys $tally->{$table}->%*
        } keys %$tally;
    };
    return $text->(tally_of($last)) eq $text->(tally_of(@earlier), %OPPOSITE);
}

# Gives nothing if it is proved that no client was told of any of them, or saw one. Otherwise { text }, with
# `spoils_verdict` if what the failover took for proved has not held.
#
# Under strict semi-sync with AFTER_SYNC a commit shows only once it is acknowledged, and the failover proved that the
# new primary has all that was. That speaks for the time in which semi-sync was seen to be strict: up to the last
# reading before the failure; or, if the process lived on, up to the first reading after it.
# %seen: promotion, first_contact (the server's row then), stopped_cleanly, ping_interval.
sub doubt_about_clients ($transactions, %seen) {
    my $lack = _lack_of_proof(%seen);
    return { text => $lack } if $lack;
    my $latest       = max map { $_->{time} } @$transactions;
    my $has_lived_on = $seen{first_contact}{started_at} == $seen{promotion}{last_seen}{started_at};
    my $lapse        = $has_lived_on ? _lapse_while_cut_off($latest, %seen) : _lapse_before_restart($latest, %seen);
    return { text => $lapse, spoils_verdict => 1 } if $lapse;
    my ($acker) = $has_lived_on ? ($seen{promotion}{unparked} // [])->@* : ();
    return $acker ? { text => "$acker could have restarted, and acknowledged them" } : ();
}

sub _lack_of_proof (%seen) {
    my $promotion = $seen{promotion} // return 'no failover on record accounts for them';
    return 'strict semi-sync was not proved to hold at the failover'
        if !($promotion->{semisync} // {})->{proves_nothing_lost} || $promotion->{verdict}{name} ne 'lossless';
    return 'with wait_point=AFTER_COMMIT, other sessions could read them'
        if _semisync_before($promotion)->{wait_point} ne 'AFTER_SYNC';
    return $seen{first_contact} ? undef : 'it was not seen how the server came back';
}

sub _semisync_before ($promotion) { return $promotion->{semisyncs}{ $promotion->{primary} } }

sub _lapse_while_cut_off ($latest, %seen) {
    my $contact = $seen{first_contact};
    return 'semi-sync was turned off there, or fell back, while the server was cut off'
        if !never_falls_back($contact->{semisync})
        || $contact->{semisync}{fallbacks} != _semisync_before($seen{promotion})->{fallbacks};
    return $latest > $contact->{clock} + 1 ? 'some were written after Regent had closed the server' : undef;
}

sub _lapse_before_restart ($latest, %seen) {
    return 'the server was shut down, which ends the wait of commits' if $seen{stopped_cleanly};
    my $watched_until = ($seen{promotion}{last_seen}{clock} // 0) + $seen{ping_interval} + SLACK_SECONDS;
    return if $latest <= $watched_until && $latest <= $seen{first_contact}{started_at};
    return 'some were written when nobody could see whether semi-sync still held';
}

# They must be the last in the binlog, and all that the cluster lacks. $judgement is from judge_rejoin.
sub why_not_the_tail ($transactions, $row, $judgement) {
    return 'they were not found in its binlog' if !@$transactions;
    my $shared = first { _is_shared($_, $row, $judgement) } @$transactions;
    return name_of($shared) . ' came after them, and is on the primary too' if $shared;
    return                                                                  if !has_gtids($row);
    my $elsewhere = gtids($row, $judgement->{extra_gtids})->minus(gtids($row, map { $_->{gtid} } @$transactions));
    return $elsewhere->is_empty ? () : $elsewhere->text . ' is not among the last transactions in its binlog';
}

sub _is_shared ($transaction, $row, $judgement) {
    return $transaction->{origin} != $row->{server_id} if !$transaction->{gtid};
    my $lacking = gtids($row, $transaction->{gtid})->minus(gtids($row, $judgement->{cluster_gtids}));
    return ($judgement->{covers} ? $lacking->beyond(gtids($row, $judgement->{covers})) : $lacking)->is_empty;
}

# A server's GTIDs without those that only it has. A MariaDB entry falls back to where the cluster has it.
sub gtids_without ($row, $judgement) {
    my ($own, $extra, $cluster) = map { gtids($row, $_) } $row->{gtids}, @$judgement{qw(extra_gtids cluster_gtids)};
    return $own->minus($extra)->text if $row->{flavor} eq 'mysql';
    my %is_set_back = map  { s/-\d+\z//r => 1 } split /,/, $extra->text;
    my @earlier     = grep { $is_set_back{s/-\d+\z//r} } split /,/, $cluster->text;
    return gtids($row, $own->minus($extra)->text, @earlier)->text;
}

# $facts: tables ({ key => from Regent::Server::Rewinding::describe }), runs_triggers, max_packet.
sub why_not_invert ($transactions, $row, $facts) {
    my $stuck = first { $_->{obstacle} } @$transactions;
    return name_of($stuck) . " $stuck->{obstacle}"                                       if $stuck;
    return "its binlog leaves out some of what it writes ($row->{binlog_filters})"       if $row->{binlog_filters};
    return 'slave_run_triggers_for_rbr is on there, so triggers could run a second time' if $facts->{runs_triggers};
    for my $change (map { $_->{changes}->@* } @$transactions) {
        my $key = table_key($change->{table});
        my $why = _about_change($change, $facts->{tables}{$key}, $facts->{max_packet}) // next;
        return "$key $why";
    }
    return;
}

sub _about_change ($change, $table, $max_packet) {
    return 'is no longer there'                                            if !$table;
    return 'is a ' . lc($table->{type}) =~ s/versioned\z/versioned table/r if $table->{type} ne 'BASE TABLE';
    return "is not transactional (its engine is $table->{engine})"         if $table->{engine} ne 'InnoDB';
    return 'has temporal columns in the format of MariaDB 5.3'
        if any { $_->{type} =~ /mariadb-5\.3/ } $table->{columns}->@*;
    return "has a foreign key that cascades on $change->{kind}, which the binlog does not show"
        if $table->{referred_by} & ($CASCADES{ $change->{kind} } // 0);
    my $needed = int 1.4 * (length($change->{body}) + length $change->{map}) + 1024;
    return $needed > $max_packet
        ? "has a row too large to send; set max_allowed_packet there to $needed or more"
        : undef;
}

# What is left of a rewind that was cut short, given the server as it is now: reset, attach, or nothing, since it has
# to be judged afresh. $written are its own transactions since the place that $state names.
sub progress_of_rewind ($state, $row, $written) {
    return          if $state->{stage} eq 'taking back' || @$written;
    return 'attach' if !has_gtids($row);
    my ($own, $wanted, $before) = map { gtids($row, $_) } $row->{gtids}, @$state{qw(gtids gtids_before)};
    return $own->contains($wanted) ? 'attach' : () if $state->{stage} eq 'reset';
    return 'reset'                                 if $own->text eq $before->text || $own->text eq $wanted->text;

    # Between its two statements, a reset looks like one that a person has made to load a dump.
    return $state->{stage} eq 'resetting' && $state->{last_seen}{started_at} == $row->{started_at} ? 'reset' : ();
}

# A server that went down within the reset may have rows, and no GTIDs for them. It would fetch them all again.
sub has_lost_gtids ($state, $row) {
    return $state && $state->{gtids} && !gtids($row, $row->{gtids})->contains(gtids($row, $state->{gtids}));
}

1;
