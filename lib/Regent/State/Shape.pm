package Regent::State::Shape;

use v5.26;
use warnings;
use experimental 'signatures';

# What each stored document must look like for the code that reads it. Fields that are not named here pass.

use Exporter 'import';
use Scalar::Util 'looks_like_number';

our @EXPORT_OK = qw(flaw_in);

# A shape is 'text' or 'number'; [shape] for a list; or a hash of fields, where '*' stands for every field.
# A field may be missing or null, unless its name ends in '!'. With '?' it may be missing, but not null.
my $POSITION = { 'file!' => 'text', 'pos!' => 'number' };
my $MARKS    = { '*!'    => { operation => 'text' } };
my $HOLD     = { by      => 'text', reason => 'text', since => 'number', until => 'number' };
my $FINDING  = { 'name!' => 'text', reason => 'text' };

my %OPERATION = (
    'id!'       => 'text',
    'kind!'     => 'text',
    'started!'  => 'number',
    'notes!'    => ['text'],
    'timeline!' => [{ 'step!' => 'text', 'at!' => 'number', 'seconds!' => 'number', 'text!' => 'text' }],
    number      => 'number',
    verdict     => $FINDING,
    diagnosis   => $FINDING,
    fences      => [{}],
    extracts    => [{}],
    lead_ins    => [[{}]],
    (map { $_ => 'text' } qw(primary winner server error)),
    (map { $_ => ['text'] } qw(replicas voters attached)),
    (map { $_ => $POSITION } qw(position base collected end)),
    (map { $_ => {} } qw(channels passed_over host last_seen left absent)),
);

my %SHAPE = (
    journal => { %OPERATION, 'step!'    => 'text' },
    history => { %OPERATION, 'outcome!' => 'text', 'seconds!' => 'number' },
    state   => {
        'format!'    => 'number',
        'number?'    => 'number',
        'servers?'   => { '*!' => { binlog => $POSITION, channel => {}, semisync => {}, started_at => 'number' } },
        'processes?' => { '*'  => {} },
        'samples?'   => [\&_flaw_in_sample],
        'deposed?'   => $MARKS,
        'behind?'    => $MARKS,
        (map { ("$_?" => {}) } qw(stranded doubted unsettled rewinds)),
        (map { $_ => {} } qw(assured promised alarm unpublished)),
        'persisted?'  => {},
        'witnessing?' => {},
        primary       => 'text',
        may_be_open   => 'text',
        paused        => $HOLD,
        'drained?'    => { '*!'  => $HOLD },
        'alerts?'     => { '*!'  => { 'text!' => 'text', 'severity!' => 'text', 'since!' => 'number' } },
        'limits?'     => { '*!'  => 'number' },
        silences      => { '*!'  => { 'server!' => 'number', 'host!' => 'number' } },
        roll          => { 'id!' => 'text', 'done!' => ['text'] },
        schedule      => { 'at!' => 'number' },
        closed        => {},
        loss          => { 'operation!' => 'text', 'reason!' => 'text' },
        owed          => {},
        assured_from  => $POSITION,
        guard_voters  => ['text'],
        map { $_ => 'number' } qw(last_failover last_contact guard),
    },
);

# Says what is wrong with the document of that name, or returns nothing.
sub flaw_in ($name, $document) {
    my $shape = $SHAPE{ $name =~ s/-.*//sr } // {};
    return _flaw({ format => 'number', %$shape }, $document, '');
}

sub _flaw ($shape, $value, $path) {
    my $place = length $path ? "its field $path" : 'it';
    return $shape->($value, $path) if ref $shape eq 'CODE';
    return ref $value eq 'HASH' ? _flaw_in_fields($shape, $value, $path) : "$place is not an object"
        if ref $shape eq 'HASH';
    return ref $value eq 'ARRAY' ? _flaw_in_items($shape, $value, $path) : "$place is not a list"
        if ref $shape eq 'ARRAY';
    return "$place is not a number" if $shape eq 'number' && (ref $value || !looks_like_number($value));
    return "$place is not text"     if ref $value || !defined $value;
    return;
}

sub _flaw_in_items ($shape, $list, $path) {
    for my $index (0 .. $#$list) {
        return _flaw($shape->[0], $list->[$index], "$path\[$index]") // next;
    }
    return;
}

sub _flaw_in_fields ($shape, $object, $path) {
    for my $key (sort keys %$shape) {
        my ($pattern, $mark) = $key =~ /\A(.*?)([!?]?)\z/;
        for my $name ($pattern eq '*' ? sort keys %$object : $pattern) {
            my $field     = length $path ? "$path.$name" : $name;
            my $is_needed = $mark eq '!' || $mark eq '?' && exists $object->{$name};
            return "its field $field is missing" if $is_needed && !defined $object->{$name};
            return _flaw($shape->{$key}, $object->{$name} // next, $field) // next;
        }
    }
    return;
}

sub _flaw_in_sample ($sample, $path) {
    return "its field $path is not a list" if ref $sample ne 'ARRAY';
    return _flaw(number => $sample->[0], "$path\[0]") // _flaw($POSITION, $sample->[1], "$path\[1]");
}

1;
