package Regent::Test::Binlog;

use v5.26;
use warnings;
use experimental 'signatures';

# Made-up binlogs and relay logs, in MySQL's layout.

use Compress::Raw::Zlib ();
use Regent::Position::File 'position';

use constant { SOURCE => 1, REPLICA => 2 };

sub event ($type, $body, $end, $server_id = SOURCE) {
    my $bytes = pack('V C V V V v', 1, $type, $server_id, 19 + length($body) + 4, $end, 0) . $body;
    return $bytes . pack 'V', Compress::Raw::Zlib::crc32($bytes);
}

sub format_body ($created = 0) { return pack 'v a50 V C a40 C', 4, '8.4.0', $created, 19, '', 1 }
sub query_body ($text) { return pack 'x8 C x2 v Z* a*', 3, 0, 'app', $text }

# Starts a source with one open binlog.
# With `unnumbered`, events inside a transaction have no end position, as from MariaDB 11.4.
sub new ($class, %options) {
    my $self = bless { %options, files => {}, transactions => [], events => [], number => 0 }, $class;
    return $self->_open;
}

sub transactions ($self) { return $self->{transactions}->@* }
sub files        ($self) { return $self->{files} }
sub end          ($self) { return position($self->{name}, length $self->{files}{ $self->{name} }) }

sub add_transaction ($self, $size = int rand 300) {
    my @shapes = (
        [[2, query_body('BEGIN')], [19, 'map'], [30, 'r' x $size], [16, 'x' x 8]],
        [
            [2, query_body('BEGIN')],
            [2, query_body('ROLLBACK TO a')],
            [2, query_body('INSERT ' . 'v' x $size)],
            [2, query_body('COMMIT')]
        ],
        [[5,  'intvar'],                                               [2,  query_body('DROP TABLE ' . 't' x $size)]],
        [[2,  query_body('CREATE TABLE t (a INT) START TRANSACTION')], [30, 'r' x $size], [16, 'x' x 8]],
        [[2,  query_body(q{XA START X'61'})], [30, 'r' x $size], [2, query_body(q{XA END X'61'})], [38, 'prepare']],
        [[40, 'z' x $size]],
    );
    my $start = $self->end;
    my $bytes = join '', map { $self->_append(@$_) } [33, pack 'N', scalar $self->transactions],
        $shapes[rand @shapes]->@*;
    push $self->{transactions}->@*, { start => $start, end => $self->end, bytes => $bytes };
    return $self;
}

sub rotate ($self) {
    $self->_append(4, pack('Q<', 4) . sprintf 'bin.%06d', $self->{number} + 1);
    return $self->_open;
}

sub write_to ($self, $directory, $files = $self->files) {
    $directory->child($_)->spew_raw($files->{$_}) for keys %$files;
    return $directory;
}

# The relay files of a replica that received everything, cut by size now and then.
sub relay_files ($self, $cut_chance = 0.1) {
    my (@files, $format);
    my $next_file = sub {
        $files[-1] .= event(4, pack('Q<', 4) . sprintf('relay.%06d', @files + 1), 0, REPLICA) if @files;
        push @files, "\xfebin" . event(15, format_body(), 0, REPLICA);
    };
    $next_file->();
    $files[-1] .= event(4, pack('Q<', 4) . 'bin.000001', 0);
    for my $event ($self->{events}->@*) {
        my ($type, $bytes) = @$event;
        $format = $bytes if $type == 15;
        $next_file->() if $type == 4;
        if ($type != 4 && $type != 15 && rand() < $cut_chance) { $next_file->(); $files[-1] .= $format }
        $files[-1] .= $bytes;
    }
    return { map { sprintf('relay.%06d', $_ + 1) => $files[$_] } 0 .. $#files };
}

sub _open ($self) {
    $self->{name} = sprintf 'bin.%06d', ++$self->{number};
    $self->{files}{ $self->{name} } = "\xfebin";
    $self->_append(15,  format_body());
    $self->_append(161, 'bookkeeping');
    return $self;
}

sub _append ($self, $type, $body) {
    my $file  = \$self->{files}{ $self->{name} };
    my $end   = $self->{unnumbered} && $type =~ /\A(?:5|19|30)\z/ ? 0 : length($$file) + 19 + length($body) + 4;
    my $bytes = event($type, $body, $end);
    push $self->{events}->@*, [$type, $bytes];
    $$file .= $bytes;
    return $bytes;
}

1;
