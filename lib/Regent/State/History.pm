package Regent::State::History;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# A cluster's past operations. A file that cannot be read costs only its own record.

use POSIX 'strftime';
use Time::Local 'timegm';
use Regent::Util::Error 'error_text';

use Class::Tiny qw(store log);

# Resolves to { operations, unreadable => [{ id, text }] }, oldest first.
async sub latest ($self, $most = undef) {
    my @ids = await $self->_ids;
    splice @ids, 0, -$most if $most && @ids > $most;
    my %found = (operations => [], unreadable => []);
    for my $id (@ids) {
        my $record = eval { await $self->store->get("history-$id") };
        push $found{unreadable}->@*, { id => $id, text => error_text($@) } if $@;
        push $found{operations}->@*, $record // ();
    }
    return \%found;
}

# Resolves to the record, or to undef with a warning in the log.
async sub find ($self, $id) {
    my $record = defined $id ? eval { await $self->store->get("history-$id") } : undef;
    return $record if $record || !defined $id;
    my $why = $@ ? error_text($@) : "the record of operation $id is missing (history-$id.json)";
    $self->log->warning("$why; going on without it") if $self->log->is_news("history $id" => $why);
    return $record;
}

# An id is the time in UTC. After the clock has stepped back, it is a millisecond more than the last one instead.
async sub id_not_before ($self, $id) {
    my ($last) = reverse grep { /\A\d{8}-\d{6}\.\d{3}\z/a } await $self->_ids;
    return $id if !defined $last || $id gt $last;
    my ($year, $month, $day, $hour, $minute, $second, $milliseconds) = unpack 'A4 A2 A2 x A2 A2 A2 x A3', $last;
    my $time = eval { timegm($second, $minute, $hour, $day, $month - 1, $year) } // return $id;
    $milliseconds++;
    return strftime('%Y%m%d-%H%M%S', gmtime $time + int $milliseconds / 1000) . sprintf '.%03d', $milliseconds % 1000;
}

async sub _ids ($self) {
    return map { s/\Ahistory-//r } await $self->store->names('history-');
}

1;
